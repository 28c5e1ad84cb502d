"""What to tell the user when PyTorch's own operator is wrong, or refuses."""

import torch

from ..store import Phase
from ..store.run import Observation
from . import evidence
from .comparison import Mismatch
from .result import Result

_MOST_SHOWN = 3
_REFUSAL_REMEDIES = {
    "aliasing": "Clone each tensor that is returned twice, returned unchanged or a view of another",
    "input mutation": "Write to no operand or buffer inside the operator",
    "outside the scope": "Return values from the body instead of storing them outside it",
    "combine_mode='pointwise'": 'Pass combine_mode="generic"',
    "scan dimension > 0": "Skip the call when the sequence is empty",
}


def quantity(order: int) -> str:
    return ("result", "gradient", "second derivative", "higher derivative")[min(order, 3)]


def agreement(operator: str, order: int) -> Result:
    return Result("verified", f"PyTorch's own {operator} gives the same {quantity(order)}s")


def mismatch(
    operator: str, order: int, differing: list[Mismatch], labels: list[str], redraws: bool = False
) -> Result:
    rows = [
        Observation(f"{labels[found.slot]}, {whose}", evidence.elements(tensor, found.element))
        for found in differing[:_MOST_SHOWN]
        for whose, tensor in (("right", found.ours), ("PyTorch's", found.theirs))
    ]
    if order > 1:
        rows.append(
            Observation("shown", "only the share that flows back through the earlier gradient")
        )
    if redraws:
        rows.append(Observation("cause", "its backward draws new random numbers"))
        remedy = "Draw the random numbers outside the operator and pass them in"
    elif order == 1 and any(found.nonfinite for found in differing):
        remedy = "Detach, inside the body, the outputs that the loss does not use"
    else:
        remedy = ""
    return Result(
        "torch_mismatch",
        f"PyTorch's own {operator} gives a wrong {quantity(order)} here, "
        "so the script is wrong when it runs without gradwalk",
        _or_replace(operator, remedy),
        rows,
        "backward" if order else "forward",
    )


def refusal(operator: str, cause: str, phase: Phase) -> Result:
    what = "this call" if phase == "forward" else "to differentiate this call"
    remedy = next((remedy for clue, remedy in _REFUSAL_REMEDIES.items() if clue in cause), "")
    return Result(
        "torch_refusal",
        f"PyTorch's own {operator} refuses {what}, so the script fails without gradwalk",
        _or_replace(operator, remedy),
        [Observation(f"torch {torch.__version__} says", cause)],
        phase,
    )


def _or_replace(operator: str, remedy: str) -> str:
    plain = "`if`" if operator in ("cond", "switch") else "loop"
    start = f"{remedy}, or use" if remedy else "Use"
    return f"{start} gradwalk.core.{operator} or a plain Python {plain}."
