"""Finds the faults in a recording, and explains its values."""

from .diagnosis import check
from .explain.chain import why
from .finding import ChainLink, Finding

__all__ = ["ChainLink", "Finding", "check", "why"]
