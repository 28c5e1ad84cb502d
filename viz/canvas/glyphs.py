"""The signs that the canvas draws with."""

LEGEND = (
    ("╭──╮", "a step that is done"),
    ("┏━━┓", "the current step"),
    ("╭╌╌╮", "a step still to come"),
)
