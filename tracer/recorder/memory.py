"""What is known of one storage, and of each tensor that lies in it."""

import weakref
from typing import Any

from torch import Tensor

from ..recording import NONE
from .layouts import Geometry, fingerprint, memory_of, overlap, reach
from .vault import Kept

NEVER = -1
_NOTHING: Kept = (NONE, NONE, NONE)
_MOST_WRITES = 1 << 12
_COMPARED_EXACTLY = 1 << 22


class Entry:
    """The value that a tensor held when it was last seen."""

    __slots__ = (
        "aliases", "checksum", "flags", "geometry", "kept", "name", "requires_grad", "seen",
        "valid", "value",
    )  # fmt: skip

    def __init__(self, geometry: Any, name: int = NONE, flags: int = 0) -> None:
        self.geometry, self.name, self.flags = geometry, name, flags
        self.value = NONE
        self.aliases: tuple[int, ...] = ()
        self.kept = _NOTHING
        self.seen = self.valid = NEVER
        """The clock when it was last right; `valid` stays `NEVER` if each use must look again."""
        self.requires_grad = False
        self.checksum: int | None = None
        """None until it is measured; only shared memory has a real one."""


class Memory:
    """One storage."""

    __slots__ = (
        "blob", "by_geometry", "id", "owner", "shared", "tensors", "unfilled", "version", "writes",
        "written",
    )  # fmt: skip

    def __init__(self, owner: object, id_: int) -> None:
        self.owner, self.id = owner, id_
        self.tensors: dict[int, Entry] = {}
        self.by_geometry: dict[Geometry, Entry] = {}
        """The first tensor with each geometry since the last write."""
        self.written = 0
        self.writes: tuple[()] | list[tuple[int, int, Geometry | None]] = ()
        """The clock, the value and the place of recent writes. One with no place hits all."""
        self.blob = NONE
        self.shared = False
        """Whether it can change unseen, through NumPy or another process."""
        self.unfilled = False
        self.version = 0
        """The highest version counter that the recorded writes explain."""

    def note_write(self, clock: int, value: int, place: Geometry | None) -> None:
        self.written = clock
        self.version += 1
        self.by_geometry.clear()
        if place is None or not self.writes:
            self.writes = [(clock, value, place)]
            return
        self.writes.append((clock, value, place))
        if len(self.writes) > _MOST_WRITES:
            older = _MOST_WRITES // 2
            self.writes[:older] = [(self.writes[older - 1][0], NONE, None)]

    def writes_to(self, geometry: Geometry, since: int) -> list[int]:
        """The values written over a view after the clock stood at `since`, oldest first."""
        values = []
        for clock, value, place in reversed(self.writes):
            if clock <= since:
                break
            if place is None or overlap(place, geometry):
                values.append(value)
        return values[::-1]


class Handle(weakref.ref[Tensor]):
    """A short cut from a tensor to what is known of it, which spares a look at its storage and
    geometry. It is found as `tensor.__weakref__`, where no copy or pickle of the tensor sees it."""

    __slots__ = ("entry", "memory")
    entry: Entry
    memory: Memory
    __hash__, __eq__ = object.__hash__, object.__eq__  # pyright: ignore


def checksum_of(tensor: Tensor, geometry: Geometry) -> int:
    """Of the bytes that a view of the tensor's storage spans."""
    if not tensor.is_cpu:
        return 0
    offset, layout = geometry
    size = layout.dtype.itemsize
    data = memory_of(tensor.untyped_storage())[offset * size :]
    return fingerprint(data[: reach(layout.shape, layout.strides) * size], _COMPARED_EXACTLY)
