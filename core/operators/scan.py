"""`scan`: a loop over the slices of `xs`. Its backward is a `scan` in the other direction.

# forward                                  # backward
for i in range(n):                         for i in reversed(range(n)):
    carry, ys[i], stack[i] = f(                d_carry, d_xs[i], d = df(
        carry, xs[i], w)                           d_carry, d_ys[i], stack[i], w)
                                               d_w += d
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..direct.calls import apply
from ..exceptions import OperatorError
from ..ir.builder import Builder, cotangents_of, with_captures
from ..ir.control import ControlOp, Reversal
from ..ir.nodes import Function, Var
from ..taping.handler import Body
from ..taping.pytrees import Results, Tree, describe, function_name, parameter_names
from . import slicing
from .requirements import require_bool, require_callable


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = combine_fn(carry, x)` for each slice `x` of `xs` along `dim`.

    Returns the last carry, and the `y`s stacked along `dim`. With `reverse` it starts at the last
    slice. If `xs` is None, it runs `length` times.
    """
    require_callable("scan", combine_fn=combine_fn)
    require_bool("scan", "reverse", reverse)
    if length is not None and (type(length) is not int or length < 0):
        raise OperatorError("scan", f"length must be an int of 0 or more, but is {length!r}")
    carry, inputs, ys = Tree(init, "init"), Tree(xs, "xs"), Results("scan", "an earlier y")
    count = len(carry.leaves)
    sliced: list[Tensor] = []
    if any(leaf is not None for leaf in inputs.leaves):
        sliced, dim = slicing.leading("scan", inputs, dim)
        if length not in (None, len(sliced[0])):
            raise OperatorError("scan", f"length is {length}, but xs has length {len(sliced[0])}")
        length = len(sliced[0])
    elif length is None:
        return init, []
    else:
        dim = 0

    def body(*flat: Any) -> list[Any]:
        x = inputs.build(flat[count:]) if sliced else None
        result = combine_fn(carry.build(flat[:count]), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} items" if isinstance(result, tuple | list) else describe(result)
            raise OperatorError("scan", f"combine_fn must return (carry, y), but returned {found}")
        leaves = carry.match(result[0], "scan", "combine_fn's carry")
        return leaves + ys.flatten(result[1], "combine_fn's y")

    def parameters() -> list[str]:
        carry_name, x_name = parameter_names(combine_fn, ["carry", "x"])
        return carry.names(carry_name) + (inputs.names(x_name) if sliced else [])

    operator = Scan(carries=count, xs=len(sliced), length=length, reverse=reverse)
    bodies = [Body(body, combine_fn, function_name(combine_fn, "body"), parameters)]
    results = apply(operator, bodies, [*carry.leaves, *sliced])
    stacked = results[count:] if length else slicing.empty_results("scan", body, results, sliced)
    return carry.build(results[:count]), ys.build(slicing.restored(stacked, dim))


@dataclass(frozen=True, kw_only=True)
class Scan(ControlOp):
    length: int
    reverse: bool

    name = "scan"

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        (body,), count = blocks, self.carries
        carries, xs, captures = self.split(args)
        step = -1 if self.reverse else 1
        ys = []
        for row in slicing.rows(xs, self.length)[::step]:
            results = body(*carries, *row, *captures)
            carries = results[:count]
            ys.append(results[count:])
        return [*carries, *map(slicing.stack, zip(*ys[::step], strict=True))]

    def backward(self, builder: Builder, call: Reversal) -> list[Var]:
        body = Builder("d_body")
        d_carries, d_ys, frames = call.per_iteration()
        sums = cotangents_of(call.inputs.captures)
        body.take([*d_carries, *sums, *d_ys, *frames])
        d = call.pull_back(body, frames, d_carries + d_ys, sums)
        blocks, captures = with_captures(body.finish([*d.carries, *d.captures, *d.xs]))

        init = [*call.d_carries, *[None] * len(sums)]
        xs = [*call.d_ys, *call.residuals]
        back = Scan(carries=len(init), xs=len(xs), length=self.length, reverse=not self.reverse)
        d_init, d_xs, d_captures = map(cotangents_of, call.arguments)
        builder.emit(back, [*init, *xs, *captures], d_init + d_captures + d_xs, blocks)
        return d_init + d_xs + d_captures

    def residuals_of(self, frames: list[Any]) -> Any:
        return frames[::-1] if self.reverse else frames

    def settings(self) -> dict[str, Any]:
        shown = {} if self.xs else {"length": self.length}
        return shown | {"reverse": True} if self.reverse else shown
