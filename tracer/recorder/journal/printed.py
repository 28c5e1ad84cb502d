"""The script's output, within a share of the memory: its beginning and its end."""

from collections import deque
from typing import Literal

from ...store import Output

_SHARE = 16
_OVERHEAD = 200
_LONGEST_MERGED = 1 << 12


class Printed:
    def __init__(self, memory: int) -> None:
        self._half = memory // _SHARE // 2
        self._head: list[Output] = []
        self._tail: deque[Output] = deque()
        self._head_bytes = self._tail_bytes = self._lost = 0

    @property
    def nbytes(self) -> int:
        return self._head_bytes + self._tail_bytes

    def add(self, step: int, stream: Literal["stdout", "stderr"], text: str) -> None:
        in_head = not self._tail and self._head_bytes + len(text) + _OVERHEAD <= self._half
        if not in_head and len(text) > self._half:
            self._lost += len(text) - self._half
            text = text[-self._half :]
        pieces = self._head if in_head else self._tail
        last = pieces[-1] if pieces else None
        size = len(text)
        if last and (last.step, last.stream) == (step, stream) and len(last.text) < _LONGEST_MERGED:
            last.text += text
        else:
            pieces.append(Output(step, stream, text))
            size += _OVERHEAD
        if in_head:
            self._head_bytes += size
            return
        self._tail_bytes += size
        while self._tail_bytes > self._half and len(self._tail) > 1:
            length = len(self._tail.popleft().text)
            self._tail_bytes -= length + _OVERHEAD
            self._lost += length

    def pieces(self) -> list[Output]:
        if not self._lost:
            return [*self._head, *self._tail]
        gap = f"\n[gradwalk: {self._lost} characters of output were dropped to stay in --memory]\n"
        return [*self._head, Output(self._tail[0].step, "stderr", gap), *self._tail]
