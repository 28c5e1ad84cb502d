"""The one autograd node that runs a `df`.

Residuals are outputs of the node too, and pass through `save_for_backward`. So autograd notices an
edit in place, and frees them. And when `df` itself is differentiated, their cotangents come back to
this node as the temporary vjps.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import torch_private

Backward = Callable[[Sequence[Any], dict[int, Tensor], Sequence[Any]], Sequence[Tensor | None]]
"""Takes the outputs' cotangents, the saved tensors' vjps by position, and the saved tensors.
Gives a gradient for each input."""


class Spoiled:
    """Stands for a saved tensor that was edited or freed. As in eager, only using it raises."""

    def __init__(self, error: RuntimeError) -> None:
        self._message = str(error)

    def fail(self) -> NoReturn:
        raise RuntimeError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        self.fail()

    def __bool__(self) -> NoReturn:
        self.fail()

    def __index__(self) -> NoReturn:
        self.fail()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, _ = torch_private.tree_flatten((args, kwargs))
        next(leaf for leaf in leaves if type(leaf) is cls).fail()


def take_over(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    differentiable: Callable[[Tensor], bool],
    backward: Backward,
) -> Sequence[Tensor]:
    """Aliases of the outputs, whose gradients `backward` takes to the inputs.

    No tensor may be twice among the outputs, nor among the saved.
    """
    known = {id(tensor) for tensor in (*inputs, *outputs)}
    temporaries = [p for p, t in enumerate(saved) if id(t) not in known and differentiable(t)]
    results: Any = ControlFlow.apply((outputs, saved, temporaries, backward), *inputs)
    return results[: len(outputs)]


class ControlFlow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, temporaries, ctx.backward_function = job
        ctx.outputs, ctx.temporaries, ctx.saved = len(outputs), temporaries, len(saved)
        ctx.set_materialize_grads(False)
        aliases = {id(t): t.detach() for t in (*outputs, *map(saved.__getitem__, temporaries))}
        # Autograd cannot know that two of these share memory. As views, they refuse to be edited.
        sharing = Counter(map(torch_private.storage_id, (*inputs, *outputs)))
        for output in outputs:
            if sharing[torch_private.storage_id(output)] > 1:
                aliases[id(output)] = aliases[id(output)].view_as(output)
        ctx.save_for_backward(*[aliases.get(id(tensor), tensor) for tensor in saved])
        return tuple(aliases.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        rest = zip(ctx.temporaries, cotangents[ctx.outputs :], strict=True)
        vjps = {position: vjp for position, vjp in rest if vjp is not None}
        with torch_private.without_autocast():
            return None, *ctx.backward_function(cotangents[: ctx.outputs], vjps, _saved(ctx))


def _saved(ctx: Any) -> Sequence[Tensor | Spoiled]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        try:
            return [*map(_or_spoiled, torch_private.saved_one_by_one(ctx))]
        except RuntimeError:
            return [Spoiled(error)] * ctx.saved


def _or_spoiled(unpack: Callable[[], Tensor]) -> Tensor | Spoiled:
    try:
        return unpack()
    except RuntimeError as error:
        return Spoiled(error)
