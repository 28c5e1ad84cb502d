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
        if math.isfinite(each.loss) and (is_scaled or math.isfinite(each.gradient_norm)):
            continue
        message = (
            f"training step {each.number} has a loss of {spell(each.loss)} and a gradient norm of "
            f"{spell(each.gradient_norm)}, but its operators are not in the recording"
        )
        options = f"--stop-on nonfinite or --passes {max(each.number - 1, 0)}:{each.number + 1}"
        found = _finding(message, options, each.number, each.optimizer_step)
        return [found] if each.pass_ == NONE else []
    return []


def find_stop(recording: Store) -> list[Finding]:
    """For a run that `--stop-on` ended, where the recording does not show the cause."""
    ending = recording.run.ending
    if ending.kind != "stopped":
        return []
    message = f"{ending.message}, but its cause is not in the recording"
    return [_finding(message, f"--passes {ending.training_step}", ending.training_step, None)]


def _finding(message: str, options: str, number: int | None, update: int | None) -> Finding:
    remedy = f"Record again with {options}."
    return Finding(
        "nonfinite", "error", message, remedy=remedy, training_step=number, optimizer_step=update
    )
