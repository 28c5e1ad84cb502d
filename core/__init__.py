"""Graphs with nested blocks, their differentiator, and the control-flow operators."""

from .errors import CaptureError, OperatorError
from .operators.associative_scan import associative_scan
from .operators.cond import cond
from .operators.map import map
from .operators.scan import scan
from .operators.switch import switch
from .operators.while_loop import while_loop

__all__ = [
    "CaptureError",
    "OperatorError",
    "associative_scan",
    "cond",
    "map",
    "scan",
    "switch",
    "while_loop",
]
