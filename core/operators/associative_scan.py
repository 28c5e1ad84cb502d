"""`associative_scan`: all prefixes of `xs` in 2 log n levels. Its backward undoes the levels.

    up:    pairs = combine(x[0::2], x[1::2])        until one element is left
    down:  odd  = the prefixes of pairs             from the level above
           even = combine(odd[:-1], x[2::2])

Each level is half the size of the one below, so the work is O(n). The backward runs each level's
backward in the opposite order, with the same depth and work. It never divides, so zeros are exact.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import OperatorError
from ..ir.control import Function
from ..observer import Observer
from ..taping.handler import Batching, Body, handling
from ..taping.pytrees import Tree, describe
from . import slicing
from .applying import apply
from .branching import Branching
from .requirements import require_callable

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
    if not isinstance(reverse, bool):
        raise OperatorError(name, f"reverse must be a bool, but is {describe(reverse)}")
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
        body = Body(partial(step, combine, *args), combine.source, step.__name__)
        return apply(Level(index=index), [body], [])

    if len(xs[0]) < 2:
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


@dataclass(frozen=True, kw_only=True)
class AssociativeScan(Branching):
    """Its one block holds the levels."""

    name = "associative_scan"

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        return blocks[0](*args)

    def scope(
        self, observer: Observer, index: int, names: Sequence[str], inputs: Sequence[Any]
    ) -> AbstractContextManager[int] | None:
        return None


@dataclass(frozen=True, kw_only=True)
class Level(AssociativeScan):
    index: int

    name = "level"
    is_call = False

    def scope(
        self, observer: Observer, index: int, names: Sequence[str], inputs: Sequence[Any]
    ) -> AbstractContextManager[int]:
        return observer.iteration(self.index, [], [])
