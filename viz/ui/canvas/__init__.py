"""Lays a drawing out in terminal cells, and shows it in a Textual widget."""

from .glyphs import LEGEND
from .widget import GraphCanvas

__all__ = ["LEGEND", "GraphCanvas"]
