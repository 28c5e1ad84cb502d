"""A place in a recording, and every way to move it. Nothing here knows of Textual."""

from .breakpoints import Breakpoint, Breakpoints
from .cursor import Cursor, Position, Stuck

__all__ = ["Breakpoint", "Breakpoints", "Cursor", "Position", "Stuck"]
