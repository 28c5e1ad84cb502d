"""`switch`: one of several branches. Its backward is a `switch` on the same index.

# forward                                  # backward
y, frame = f[index](x)                     d_x = df[index](d_y, frame)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..exceptions import OperatorError
from ..ir.nodes import Function
from ..taping.pytrees import describe
from .branching import Branching, choose
from .requirements import require_scalar, require_sequence


def switch(
    index: int | Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any] = ()
) -> Any:
    """Returns `branches[index](*operands)`. An index out of range is clamped."""
    require_scalar("switch", "index", index)
    inexact = isinstance(index, Tensor) and (index.is_floating_point() or index.is_complex())
    if inexact or isinstance(index, float):
        raise OperatorError("switch", f"index must be an integer, but is {describe(index)}")
    require_sequence("switch", "branches", branches)
    if not branches:
        raise OperatorError("switch", "branches is empty")
    labelled = {f"branches[{n}]": branch for n, branch in enumerate(branches)}
    return choose(Switch(), index, labelled, operands)


@dataclass(frozen=True, kw_only=True)
class Switch(Branching):
    name = "switch"
    selectors = 1

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        index, *captures = args
        return blocks[min(max(int(index), 0), len(blocks) - 1)](*captures)

    def picks(self, selector: Tensor, position: int) -> Tensor:
        return selector >= position
