"""Learns from core what a call did: its trip counts and its branches, nested calls included."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from ...core.observer import Observer


class Situation(NamedTuple):
    path: tuple[str, ...]
    """The operators from the outermost call down to this one."""
    case: int | tuple[int, tuple[str, ...]]
    """A trip count of 0, 1 or 2 for more; or the branch taken, with the names of all."""


class SituationObserver:
    """Passes everything on to the recorder's observer."""

    def __init__(self, observer: Observer) -> None:
        self.situations: set[Situation] = set()
        self._observer = observer
        self._path: list[str] = []
        self._cases: list[Any] = []

    @contextmanager
    def call(self, kind: str) -> Iterator[int]:
        self._path.append(kind)
        self._cases.append(0)
        try:
            with self._observer.call(kind) as mark:
                yield mark
        finally:
            self.situations.add(Situation(tuple(self._path), self._cases.pop()))
            self._path.pop()

    def iteration(
        self, index: int, names: Sequence[str], carries: Sequence[object]
    ) -> AbstractContextManager[int]:
        self._cases[-1] = min(index + 1, 2)
        return self._observer.iteration(index, names, carries)

    def branch(self, taken: bool | int, names: Sequence[str]) -> AbstractContextManager[int]:
        self._cases[-1] = int(taken), tuple(names)
        return self._observer.branch(taken, names)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observer, name)
