"""The signs that the canvas draws with."""

from typing import NamedTuple

UP, DOWN, LEFT, RIGHT = 1, 2, 4, 8
SAVED = "◆"
FAULT = "✗"
CUT = "⊘"
CLOSED, OPEN = "▸", "▾"
CARRY = "↻"
PARTNER = "·"
SUM, PENDING_SUM = "⊕", "○"
SO_FAR = "…"


class Border(NamedTuple):
    corners: str
    """Top left, top right, bottom left, bottom right."""
    across: str
    side: str
    outlet: str


DONE = Border("╭╮╰╯", "─", "│", "┬")
CURRENT = Border("┏┓┗┛", "━", "┃", "┯")
PENDING = Border("╭╮╰╯", "╌", "╎", "┬")
OPEN_BOX = Border("┌┐└┘", "┈", "┊", "")

# Indexed by the directions in which the wire leaves the cell.
WIRE = " │││─╯╮┤─╰╭├─┴┬┼"
RISING_WIRE = " ║║║═╝╗╣═╚╔╠═╩╦╬"

LEGEND = (
    ("╭──╮", "a step that is done"),
    ("┏━━┓", "the current step"),
    ("╭╌╌╮", "a step still to come"),
    ("┬ [2×3] 0.5", "a result: its shape, and its norm or a scalar's value"),
    ("‖h‖ 0.5", "the norm of h"),
    ("‖∇‖ 0.4", "the norm of what a box itself gives to its parameters"),
    ("∇h", "the gradient of h"),
    (f"╰{SUM}╯", "two gradients of one value are added; ○ until then"),
    (f"{SO_FAR}{SUM}╯", "a gradient is added to the sum so far"),
    (f"{SAVED}h", "saved for the backward"),
    (f"{CARRY} h", "a loop's carry"),
    (f"{FAULT} NaN", "holds a NaN or an inf"),
    (CUT, "detached: no gradient comes back this way"),
    (f"{CLOSED} {OPEN}", "a box that opens, and one that closes"),
    ("║", "a gradient, rising beside the forward in the joint view"),
    ("─│─", "wires that cross and do not join"),
)
