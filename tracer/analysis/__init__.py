"""Finds the faults in a recording, and explains its values."""

from .diagnosis import check
from .explain.chain import why
from .finding import Finding, Link, Place

__all__ = ["Finding", "Link", "Place", "check", "why"]
