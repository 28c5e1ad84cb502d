"""`cond`: an `if`. Its backward is a `cond` on the same predicate.

# forward                                  # backward
if pred:                                   if pred:
    y, frame = f_true(x)                       d_x = df_true(d_y, frame)
else:                                      else:
    y, frame = f_false(x)                      d_x = df_false(d_y, frame)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..ir.control import Entering
from ..ir.nodes import Function
from ..observer import Observer
from .branching import Branching, choose
from .requirements import require_scalar


def cond(
    pred: bool | int | float | Tensor,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """Returns `true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`."""
    require_scalar("cond", "pred", pred)
    return choose(Cond(), pred, {"true_fn": true_fn, "false_fn": false_fn}, operands)


@dataclass(frozen=True, kw_only=True)
class Cond(Branching):
    name = "cond"
    selectors = 1

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        pred, *captures = args
        return blocks[0 if pred else 1](*captures)

    def picks(self, selector: Tensor, position: int) -> Tensor:
        return selector.logical_not()  # it is asked only about `false_fn`

    def scope(self, observer: Observer, index: int, names: Sequence[str], inputs: Any) -> Entering:
        return observer.branch(index == 0, names)
