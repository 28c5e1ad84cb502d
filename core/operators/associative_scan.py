"""`associative_scan`: all prefixes of `xs` in 2 log n levels. Its backward undoes the levels.

# forward                                  # backward
for k in range(levels):                    for k in range(levels):
    x[k + 1] = up(x[k])                        d_x[k], d_y[k + 1] = d_down(d_y[k], frame)
for k in reversed(range(levels)):          for k in reversed(range(levels)):
    y[k] = down(x[k], y[k + 1])                d_x[k] += d_up(d_x[k + 1], frame)

`up` combines neighbours, which halves the length, until one element is left: its own prefix. `down`
has the prefixes at the odd places from the level above, and fills in the even ones. So the work is
O(n), both ways. The backward never divides, so zeros are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..direct.calls import apply
from ..exceptions import OperatorError
from ..ir.control import Entering
from ..ir.nodes import Function
from ..observer import Observer, current
from ..taping.handler import Batching, Body, handling
from ..taping.pytrees import Tree
from . import slicing
from .branching import Branching
from .requirements import require_bool, require_callable

Leaves = Sequence[Tensor]


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """Returns `x0, combine_fn(x0, x1), combine_fn(combine_fn(x0, x1), x2), ...` along `dim`.

    `combine_fn` must be associative. It sees slices without `dim`, in either `combine_mode`.
    """
    name = AssociativeScan.name
    require_callable(name, combine_fn=combine_fn)
    require_bool(name, "reverse", reverse)
    if combine_mode not in ("pointwise", "generic"):
        raise OperatorError(
            name, f"combine_mode must be 'pointwise' or 'generic', but is {combine_mode!r}"
        )
    inputs = Tree(xs, "xs")
    leaves, dim = slicing.leading(name, inputs, dim)

    def flipped(leaves: Leaves) -> Leaves:
        return [leaf.flip(0) for leaf in leaves] if reverse else leaves

    levels = partial(_prefixes, _Combiner(combine_fn, inputs), flipped(leaves))
    results = apply(AssociativeScan(), [Body(levels, combine_fn, "levels")], [])
    return inputs.build(slicing.restored(flipped(results), dim))


@dataclass(frozen=True, kw_only=True)
class AssociativeScan(Branching):
    """Its one block holds the levels."""

    name = "associative_scan"

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        return blocks[0](*args)


@dataclass(frozen=True, kw_only=True)
class ScanLevel(AssociativeScan):
    """One `up` or `down`."""

    index: int

    name = "level"
    is_call = False

    def scope(self, observer: Observer, index: int, names: Sequence[str], inputs: Any) -> Entering:
        return observer.iteration(self.index, [], [])


class _Combiner:
    """Combines the pairs of a level: all at once under `vmap` if it can, else one by one."""

    def __init__(self, combine_fn: Function, xs: Tree) -> None:
        self.source = combine_fn
        self._xs = xs
        self._batched = True

    def __call__(self, earlier: Leaves, later: Leaves) -> Leaves:
        if self._batched:
            try:
                with handling(Batching()):
                    return torch.vmap(self._pair)(earlier, later)
            except OperatorError:
                raise
            except RuntimeError:  # a fault of the function's own is raised again below
                self._batched = False
        length = len(later[0])
        pairs = map(self._pair, slicing.rows(earlier, length), slicing.rows(later, length))
        return [torch.stack(column) for column in zip(*pairs, strict=True)]

    def _pair(self, earlier: Leaves, later: Leaves) -> Leaves:
        pattern = Tree(self._xs.build(later), "a slice of xs")
        result = self.source(self._xs.build(earlier), self._xs.build(later))
        # Under autocast a result has another dtype, and is promoted when it joins the elements.
        return pattern.match(result, AssociativeScan.name, "combine_fn's result", any_dtype=True)


def _prefixes(combine: _Combiner, xs: Leaves) -> Leaves:
    def level(index: int, step: Function, *args: Leaves) -> Leaves:
        def run() -> Leaves:
            made = step(combine, *args)
            if observer := current():
                observer.level(length, [leaf for leaves in args for leaf in leaves], made)
            return made

        return apply(ScanLevel(index=index), [Body(run, combine.source, step.__name__)], [])

    if (length := len(xs[0])) < 2:
        return [x.clone() for x in xs]
    below: list[Leaves] = []
    while len(xs[0]) > 1:
        below.append(xs)
        xs = level(len(below) - 1, up, xs)
    for index, elements in enumerate(reversed(below), len(below)):
        xs = level(index, down, elements, xs)
    return xs


def up(combine: _Combiner, xs: Leaves) -> Leaves:
    return combine([x[:-1:2] for x in xs], [x[1::2] for x in xs])


def down(combine: _Combiner, xs: Leaves, odds: Leaves) -> Leaves:
    evens = [x[:1] for x in xs]
    if count := (len(xs[0]) - 1) // 2:
        rest = combine([odd[:count] for odd in odds], [x[2::2] for x in xs])
        evens = [torch.cat(parts) for parts in zip(evens, rest, strict=True)]
    return [*map(_interleave, evens, odds)]


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    if len(even) == len(odd):
        return torch.stack([even, odd], 1).flatten(0, 1)
    return torch.cat([_interleave(even[:-1], odd), even[-1:]])
