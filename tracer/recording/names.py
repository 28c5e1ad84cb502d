"""What to call operators and values."""

from .recording import Recording
from .tables import NONE


def short_op(op: str) -> str:
    """`sqrt` for `aten.sqrt.default`."""
    parts = op.split(".")
    return parts[1] if len(parts) > 1 else op


def value_name(recording: Recording, value: int) -> str:
    """The user's name for a value, `∇h` for a gradient, or else its producer's operator."""
    row = recording.value(value)
    primal = recording.gradient_primal(value)
    if not row.name and primal != NONE and primal < value:
        return "∇" + value_name(recording, primal)
    if row.name or row.producer == NONE:
        return row.name or "tensor"
    return short_op(recording.text(recording.tables.steps.op[row.producer]))
