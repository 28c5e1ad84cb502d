"""How each kind of card and wire looks. The legend draws its samples with the same styles."""

import math

from ..graphviz.diagram import Style
from ..theme import Ink, Theme


def card(ink: Ink, rounded: bool = False, **more: str) -> Style:
    style = "filled,rounded" if rounded else "filled"
    return {"style": style, "color": ink.line, "fillcolor": ink.fill, "penwidth": "1.2", **more}


def operator(theme: Theme, backward: bool) -> Style:
    return card(theme.gradient if backward else theme.forward, rounded=backward)


def operand(theme: Theme, backward: bool) -> Style:
    ink = theme.gradient if backward else theme.forward
    return card(Ink(ink.line, theme.paper), rounded=backward, penwidth="0.6")


def saved(theme: Theme) -> Style:
    return card(theme.saved, shape="note", penwidth="0.9")


def tainted(theme: Theme, style: Style) -> Style:
    return {**style, "color": theme.fault.line, "fillcolor": theme.fault.fill}


def culprit(theme: Theme, style: Style) -> Style:
    return {**style, "color": theme.fault.line, "fillcolor": theme.fault.line, "penwidth": "2.5"}


def absent(theme: Theme) -> Style:
    return {"style": "filled,dashed", "color": theme.muted, "fillcolor": theme.paper}


def cluster(color: str) -> Style:
    """See-through, because wires are painted first."""
    return {"style": "filled", "color": f"{color}70", "fillcolor": f"{color}0d", "penwidth": "0.8"}


def value_wire(theme: Theme) -> Style:
    return {"color": theme.forward.line, "penwidth": "1"}


def saved_wire(theme: Theme) -> Style:
    return {**value_wire(theme), "color": theme.saved.line}


def cut_wire(theme: Theme) -> Style:
    return {**value_wire(theme), "style": "dotted", "arrowhead": "tee", "arrowtail": "tee"}


def fault_wire(theme: Theme) -> Style:
    return {"color": theme.fault.line, "penwidth": "2.6", "style": "dashed"}


def gradient_wire(theme: Theme, magnitude: float | None) -> Style:
    """One scale serves all pictures, so that widths can be compared from page to page."""
    if not magnitude:
        return {"color": theme.gradient.line, "penwidth": "1.2", "style": "dotted"}
    if not math.isfinite(magnitude):
        return fault_wire(theme)
    width = 2.4 + 2 * math.tanh(0.4 * math.log10(abs(magnitude)))
    return {"color": theme.gradient.line, "penwidth": f"{width:.2f}"}
