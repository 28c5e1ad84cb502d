"""Finds the faults in a Recording, and explains its values."""

from .chain import why
from .checks import check
from .finding import Finding, Link, Place

__all__ = ["Finding", "Link", "Place", "check", "why"]
