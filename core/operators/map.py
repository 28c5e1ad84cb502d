"""`map`: one function on each slice of `xs`. Its backward is a `map` too.

# forward                                  # backward
for i in range(n):                         for i in range(n):
    ys[i], stack[i] = f(xs[i], w)              d_xs[i], d = df(d_ys[i], stack[i], w)
                                               d_w += d
"""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..direct.calls import apply
from ..ir.builder import Builder, cotangents_of, with_captures
from ..ir.control import ControlOp, Reversal
from ..ir.nodes import Function, Var
from ..ir.ops import accumulate
from ..taping.handler import Body
from ..taping.pytrees import Results, Tree, function_name, parameter_names
from . import slicing
from .requirements import require_callable


def map(f: Callable[..., Any], xs: Any, *args: Any) -> Any:
    """Stacks `f(x, *args)` for each slice `x` of `xs` along its first dimension."""
    require_callable("map", f=f)
    inputs, ys = Tree(xs, "xs"), Results("map", "an earlier result")
    sliced, _ = slicing.leading("map", inputs, 0)

    def body(*flat: Any) -> list[Any]:
        return ys.flatten(f(inputs.build(flat), *args), "f's result")

    def parameters() -> list[str]:
        return inputs.names(*parameter_names(f, ["x"]))

    operator = Map(xs=len(sliced), length=len(sliced[0]))
    bodies = [Body(body, f, function_name(f, "body"), parameters, args, operands_from=1)]
    results = apply(operator, bodies, sliced)
    stacked = results if operator.length else slicing.empty_results("map", body, [], sliced)
    return ys.build(slicing.restored(stacked, 0))


@dataclass(frozen=True, kw_only=True)
class Map(ControlOp):
    length: int
    summed: int = 0
    """How many of the first results are summed over the iterations, and not stacked."""

    name = "map"

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        (body,) = blocks
        _, xs, captures = self.split(args)
        sums, ys = [None] * self.summed, []
        for row in slicing.rows(xs, self.length):
            results = body(*row, *captures)
            sums = [*builtins.map(accumulate, sums, results)]
            ys.append(results[self.summed :])
        return [*sums, *builtins.map(slicing.stack, zip(*ys, strict=True))]

    def backward(self, builder: Builder, call: Reversal) -> list[Var]:
        body = Builder("d_body")
        _, d_ys, frames = call.per_iteration()
        body.take([*d_ys, *frames])
        d = call.pull_back(body, frames, d_ys)
        blocks, captures = with_captures(body.finish([*d.captures, *d.xs]))

        xs = [*call.d_ys, *call.residuals]
        back = Map(xs=len(xs), length=self.length, summed=len(d.captures))
        _, d_xs, d_captures = builtins.map(cotangents_of, call.arguments)
        builder.emit(back, [*xs, *captures], d_captures + d_xs, blocks)
        return d_xs + d_captures

    def settings(self) -> dict[str, Any]:
        return {"summed": self.summed} if self.summed else {}
