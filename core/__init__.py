"""Graphs with nested blocks, their differentiator, and the control-flow operators."""

from .autodiff.rules import rule
from .exceptions import CaptureError, OperatorError
from .operators.associative_scan import associative_scan
from .operators.cond import cond
from .operators.map import map
from .operators.scan import scan
from .operators.switch import switch
from .operators.while_loop import while_loop
from .traced.gradient import Gradient, differentiate
from .traced.runnable import Graph
from .traced.tracing import trace

__all__ = [
    "CaptureError",
    "Gradient",
    "Graph",
    "OperatorError",
    "associative_scan",
    "cond",
    "differentiate",
    "map",
    "rule",
    "scan",
    "switch",
    "trace",
    "while_loop",
]
