"""A NaN or inf in a training step whose operators are not in the recording."""

import math

from ... import query
from ...store import NONE, Store
from ..explain.arithmetic import spell
from ..finding import Finding
from .symptoms import Scaler


def find_dropped_nonfinite(recording: Store) -> list[Finding]:
    """A training step whose operators are gone still has its loss and its gradients' norm."""
    is_scaled = Scaler(recording).present
    for each in query.training_steps(recording):
        if math.isfinite(each.loss or 0) and (is_scaled or math.isfinite(each.gradient_norm or 0)):
            continue
        numbers = {"a loss": each.loss, "a gradient norm": each.gradient_norm}
        has = " and ".join(f"{of} of {spell(n)}" for of, n in numbers.items() if n is not None)
        message = (
            f"training step {each.number} has {has}, but its operators are not in the recording"
        )
        found = _finding(message, each.number, each.optimizer_step)
        return [found] if each.pass_ == NONE else []
    return []


def find_stop(recording: Store) -> list[Finding]:
    """For a run that `--stop-on` ended, where the recording does not show the cause."""
    ending = recording.run.ending
    if ending.kind != "stopped":
        return []
    message = f"{ending.message}, but its cause is not in the recording"
    return [_finding(message, ending.training_step or 0, None)]


def _finding(message: str, number: int, update: int | None) -> Finding:
    # The step before may have made the NaN, in its update or by fetching a batch early.
    remedy = f"Record again with --passes {max(number - 1, 0)}:{number + 1}."
    return Finding(
        "nonfinite", "error", message, remedy=remedy, training_step=number, optimizer_step=update
    )
