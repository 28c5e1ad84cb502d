"""What to call operators and values."""

from ..store.store import Store
from ..store.tables import NONE, Event, StepFlag, Zero

_WHY_ZERO = {
    Zero.BRANCH: "its branch was not taken",
    Zero.NO_TRIPS: "its loop made no trips",
    Zero.NO_GRADIENT: "no gradient came back to it",
    Zero.IN_CASE: "in case its Function gives None",
}


def short_op(op: str) -> str:
    """`sqrt` for `aten.sqrt.default`."""
    parts = op.split(".")
    return parts[1] if len(parts) > 1 else op


def why_zero(recording: Store, step: int) -> str:
    """`0: its branch was not taken`, for a step that fills in zeros. Empty for any other."""
    if recording.text(recording.tables.steps.op[step]) != Event.ZEROS:
        return ""
    return f"0: {_WHY_ZERO.get(recording.step(step).arguments.get('reason', ''), 'filled in')}"


def value_name(recording: Store, value: int) -> str:
    """The user's name for a value, `∇h` for a gradient, or else its producer's operator."""
    row = recording.value(value)
    if row.name:
        return row.name
    primal = _primal(recording, value)
    if primal != NONE and primal < value:
        return "∇" + value_name(recording, primal)
    if row.producer == NONE:
        return "tensor"
    return short_op(recording.text(recording.tables.steps.op[row.producer]))


def _primal(recording: Store, value: int) -> int:
    """A sum of gradients that is still partial belongs to what its last share belongs to."""
    primal, producer = recording.gradient_primal(value), recording.tables.values.producer[value]
    if primal != NONE or producer == NONE:
        return primal
    steps = recording.tables.steps
    adds = short_op(recording.text(steps.op[producer])) in ("add", "add_")
    if not (adds and steps.flags[producer] & StepFlag.ACCUMULATES.value):
        return NONE
    # An `add` in the forward passes one gradient to several values, so the share must be clear.
    shares = recording.primals(recording.step(producer).inputs[-1].value)
    return shares[0] if len(shares) == 1 else NONE
