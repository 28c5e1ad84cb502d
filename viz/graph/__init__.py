"""Turns a scope into a drawable graph, for the terminal canvas and for Graphviz alike."""

from .build import draw
from .listing import listing
from .model import (
    Caption,
    Drawing,
    DrawnNode,
    Edge,
    Marks,
    Measure,
    NodeKind,
    Opened,
    Quantity,
    Structure,
    Tag,
    View,
)
