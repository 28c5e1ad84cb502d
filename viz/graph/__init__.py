"""Turns a scope into a drawable graph, for the terminal canvas and for Graphviz alike."""

from .build import draw
from .listing import listing
from .model import (
    Drawing,
    Edge,
    Marks,
    Node,
    NodeKind,
    Opened,
    Outlet,
    Quantity,
    Structure,
    Tag,
    View,
)
from .places import passes_through, scope_for

__all__ = [
    "Drawing", "Edge", "Marks", "Node", "NodeKind", "Opened", "Outlet", "Quantity", "Structure",
    "Tag", "View", "draw", "listing", "passes_through", "scope_for",
]  # fmt: skip
