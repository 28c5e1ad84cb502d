"""Cutting `xs` into slices and stacking results, for `scan`, `map` and `associative_scan`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .. import observer, torch_private
from ..exceptions import OperatorError
from ..taping import handler
from ..taping.pytrees import NUMBERS, Tree, describe


def leading(operator: str, xs: Tree, dim: Any) -> tuple[list[Tensor], int]:
    """The leaves of `xs`, of equal length, with `dim` moved to the front; and `dim` from 0."""
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise OperatorError(operator, f"dim must be an int, but is {describe(dim)}")
    if not xs.leaves:
        raise OperatorError(operator, "xs holds no tensor")
    first = xs.leaves[0]
    axis = dim + first.ndim if dim < 0 and isinstance(first, Tensor) else dim
    for position, leaf in enumerate(xs.leaves):
        if not isinstance(leaf, Tensor):
            problem = f"must be a tensor, but is {describe(leaf)}"
        elif not 0 <= axis < leaf.ndim:
            problem = f"is {describe(leaf)}, which has no dimension {dim}"
        elif leaf.shape[axis] != first.shape[axis]:
            problem = (
                f"has length {leaf.shape[axis]} in dimension {axis}, "
                f"but xs{xs.paths[0]} has length {first.shape[axis]}"
            )
        else:
            continue
        raise OperatorError(operator, f"xs{xs.paths[position]} {problem}")
    return [leaf.movedim(axis, 0) if axis else leaf for leaf in map(_cut, xs.leaves)], axis


def restored(stacked: Sequence[Any], dim: int) -> list[Any]:
    """Moves the first dimension back to `dim`, in each result that has that many."""
    ys = map(_cut, stacked)
    return [y.movedim(0, dim) if isinstance(y, Tensor) and 0 < dim < y.ndim else y for y in ys]


def _cut(item: Any) -> Any:
    """With gradients off, no gradient passes through a loop's slicing and stacking. Those are on
    no tape, so in an outer body a `detach` must say so."""
    in_a_block = not torch.is_grad_enabled() and handler.current()
    return item.detach() if in_a_block and isinstance(item, Tensor) else item


def rows(xs: Sequence[Any], length: int) -> list[tuple[Any, ...]]:
    """Each iteration's slices. In a backward, an `xs` may also be None or a stack of frames."""
    columns: list[Iterable[Any]] = [
        x.unbind() if isinstance(x, Tensor) else repeat(None, length) if x is None else x
        for x in xs
    ]
    return list(zip(*columns, strict=True)) if xs else [()] * length


def stack(column: Sequence[Any]) -> Any:
    """The reverse of `rows`, for one result. Among tensors, None becomes zeros."""
    example = next((item for item in column if isinstance(item, Tensor)), None)
    if example is None:
        if isinstance(column[0], NUMBERS):
            return torch.tensor(column)
        return None if column[0] is None else list(column)

    def as_tensor(item: Any) -> Tensor:
        if item is None:
            return torch.zeros_like(example)
        if isinstance(item, Tensor):
            return item
        return torch.full_like(example, item, dtype=torch.result_type(example, item))

    return torch.stack([*map(as_tensor, column)])


def empty_results(
    operator: str, body: Callable[..., Sequence[Any]], carries: Sequence[Any], xs: Sequence[Tensor]
) -> list[Any]:
    """The stacked results of no iterations. Their shapes come from a run on fake tensors."""
    try:
        with (
            observer.unobserved(),
            handler.handling(None),
            torch.no_grad(),
            torch_private.on_fakes(),
        ):
            results = body(*carries, *(x.new_empty(x.shape[1:]) for x in xs))[len(carries) :]
            stacked = [stack([result]) for result in results]
    except OperatorError:
        raise
    except Exception as error:
        raise OperatorError(
            operator, f"with length 0 the body must run without values, but it raised {error!r}"
        ) from error
    return [
        torch.empty((0, *y.shape[1:]), dtype=y.dtype, device=y.device)
        if isinstance(y, Tensor)
        else None
        for y in stacked
    ]
