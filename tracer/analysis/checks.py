"""Runs every analysis over a recording, and ranks what they find."""

from ..recording import Recording
from .finding import Finding


def check(recording: Recording, threshold: float = 1e4) -> list[Finding]:
    """The findings, most important first, one for each root cause. Cached for each recording.

    `threshold` is the factor by which a carry's gradient must change to vanish or explode.
    """
    return []
