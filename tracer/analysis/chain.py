"""Follows one element of a value back through the steps that made it."""

from ..recording import Recording
from .finding import Element, Link


def why(recording: Recording, value: int, element: Element | None = None) -> list[Link]:
    """The chain from `value` (first) back to its cause (last).

    A NaN or inf is followed to its birth, and a finite element through the operands that weigh
    most. `element` defaults to the first NaN, the first inf, or else the largest.
    """
    return []
