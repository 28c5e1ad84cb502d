"""What a backward needs so that it can itself be differentiated.

`df` reads residuals, so differentiating `df` hands them cotangents, which must go on to the inputs
of `f`. That is the backward of `f` once more, with its residuals counted among its outputs.
"""

from collections.abc import Callable, Sequence

from ..ir.nodes import Block, Var, free_values


def with_residuals_as_outputs(
    walk: Callable[[Sequence[Var]], Block], active: set[Var]
) -> tuple[Block, list[Var]]:
    """The backward, and the residuals whose cotangents it takes. `walk` takes further outputs.

    More outputs may reach more nodes, which read more residuals. So the walk is repeated until it
    finds no new one, which is nearly always the second time.
    """
    residuals: list[Var] = []
    while True:
        backward, wanted = walk(residuals), active.difference(residuals)
        new = [value for value in free_values(backward) if value in wanted]
        if not new:
            return backward, residuals
        residuals += new
