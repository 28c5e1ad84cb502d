"""Finds a loop's carries."""

from typing import TYPE_CHECKING

from .rows import Carry

if TYPE_CHECKING:
    from .recording import Recording


def find_carries(recording: "Recording", loop: int) -> list[Carry]:
    raise NotImplementedError
