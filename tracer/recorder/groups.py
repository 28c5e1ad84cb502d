"""Small tensors of one layout, copied end to end so that they can be measured together."""

import numpy as np
from numpy.typing import NDArray

_GROWTH = 4
_NO_ROOM = memoryview(bytearray())


class Group:
    __slots__ = ("buffer", "contents", "filled", "room")

    def __init__(self) -> None:
        self.buffer = _NO_ROOM
        self.contents: list[int] = []
        self.filled = self.room = 0
        """Bytes of the buffer that are in use, and all of them."""

    def grow(self, span: int, most: int) -> None:
        """Most layouts are rare, so a buffer starts with room for one tensor."""
        buffer = memoryview(np.empty(min(max(_GROWTH * self.room, span), most), np.uint8).data)
        buffer[: self.filled] = self.buffer[: self.filled]
        self.buffer, self.room = buffer, len(buffer)

    def take(self, room: int = 0) -> tuple[list[int], NDArray[np.uint8]]:
        """Gives up the contents and their bytes, and starts again."""
        taken = self.contents, np.frombuffer(self.buffer, np.uint8, self.filled)
        self.buffer = np.empty(room, np.uint8).data if room else _NO_ROOM
        self.contents, self.filled, self.room = [], 0, room
        return taken
