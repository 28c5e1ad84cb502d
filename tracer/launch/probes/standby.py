"""Counts the script's loops until it imports torch, which it may do in the middle of one."""

from dataclasses import dataclass
from threading import get_ident
from typing import Any

from ...store import Site


@dataclass(slots=True, eq=False)
class _Counted:
    kind: str
    site: Site
    trips: int = 0
    iterating: bool = False
    adopted: Any = None
    """The recorder's token for it."""


class Standby:
    """Takes the probes' reports of loops as a recorder would, and passes them on once there is one.

    A loop reports to whatever listened when it began, for as long as it runs.
    """

    def __init__(self) -> None:
        self._thread = get_ident()
        self._open: list[_Counted] = []
        self._python: Any = None

    def hand_over(self, python: Any) -> None:
        self._python = python
        for loop in self._open:
            self._adopt(loop)

    def enter_loop(self, kind: str, site: Site) -> _Counted | None:
        if get_ident() != self._thread:
            return None
        self.resume(loop := _Counted(kind, site))
        return loop

    def begin_iteration(self, loop: _Counted | None) -> None:
        if loop and loop.adopted:
            self._python.begin_iteration(loop.adopted)
        elif loop:
            loop.trips += 1
            loop.iterating = True

    def end_iteration(self, loop: _Counted | None) -> None:
        if loop and loop.adopted:
            self._python.end_iteration(loop.adopted)
        elif loop:
            loop.iterating = False

    def leave_loop(self, loop: _Counted | None, error: BaseException | None = None) -> None:
        if loop and loop.adopted:
            self._python.leave_loop(loop.adopted, error)
        else:
            self.suspend(loop)

    def suspend(self, loop: _Counted | None) -> None:
        if loop and loop.adopted:
            self._python.suspend(loop.adopted)
        elif loop in self._open:
            self._open.remove(loop)

    def resume(self, loop: _Counted | None) -> None:
        if loop and loop.adopted:
            self._python.resume(loop.adopted)
        elif loop and self._python:
            self._adopt(loop)
        elif loop and get_ident() == self._thread:
            self._open.append(loop)

    def _adopt(self, loop: _Counted) -> None:
        loop.adopted = self._python.enter_loop(loop.kind, loop.site, loop.trips - loop.iterating)
        if loop.iterating:
            self._python.begin_iteration(loop.adopted)
