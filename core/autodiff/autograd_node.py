"""The one autograd node that runs a `df`, in place of eager autograd's graph.

Residuals pass through `save_for_backward`, so autograd frees them and notices an edit in place.
They are outputs of the node too, so that their cotangents come back to it (`second_order.py`).
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import torch_private

Backward = Callable[[Sequence[Any], dict[int, Tensor], Sequence[Any]], Sequence[Tensor | None]]
"""Takes the cotangents of the outputs, those of the saved tensors by position, and the saved
tensors. Gives a gradient for each input."""


class Spoiled:
    """Stands for a saved tensor that was edited or freed. As in eager, only using it raises."""

    def __init__(self, message: str) -> None:
        self._message = message

    def fail(self) -> NoReturn:
        raise RuntimeError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        self.fail()

    __bool__ = __index__ = fail

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, _ = torch_private.tree_flatten((args, kwargs))
        next(leaf for leaf in leaves if type(leaf) is cls).fail()


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses Python's search for cycles, which is slow among a long loop's many small objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True)
class NodeSpec:
    """What the node is made from. No tensor may be twice among the outputs, nor among the saved."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    saved: Sequence[Tensor]
    active: Sequence[int]
    """The positions of the saved tensors that need a gradient."""
    backward: Backward
    spares: Mapping[int, Tensor] = field(default_factory=dict[int, Tensor])
    """By position, copies of the saved tensors that may be edited before the backward."""
    retains: bool = False
    """Whether the saved tensors outlive a backward pass, as with `retain_graph`."""


def take_over(spec: NodeSpec, results: Sequence[Any]) -> list[Any]:
    """The results, with each of `spec.outputs` replaced by an alias that comes from the node."""
    aliases: Any = ControlFlow.apply(spec, *spec.inputs)
    by_id = dict(zip(map(id, spec.outputs), aliases, strict=False))
    return [by_id.get(id(result), result) for result in results]


class ControlFlow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: NodeSpec, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = spec.outputs, spec.saved
        known = {id(tensor) for tensor in (*inputs, *outputs)}
        temporaries = [position for position in spec.active if id(saved[position]) not in known]
        ctx.backward_function, ctx.outputs = spec.backward, len(outputs)
        ctx.temporaries, ctx.spares = temporaries, [*spec.spares]
        ctx.retains, ctx.retained = spec.retains, None
        ctx.set_materialize_grads(False)
        aliases = {id(t): t.detach() for t in (*outputs, *map(saved.__getitem__, temporaries))}
        # Autograd would miss that an edit of one output changes another in the same memory. It
        # refuses to edit a view that a Function returns, so such outputs are made views.
        sharing = Counter(map(torch_private.storage_id, (*inputs, *outputs)))
        for output in outputs:
            if sharing[torch_private.storage_id(output)] > 1:
                aliases[id(output)] = aliases[id(output)].view_as(output)
        saved = [*saved, *spec.spares.values()]
        ctx.versions = [*map(torch_private.version, saved)]
        ctx.save_for_backward(*[aliases.get(id(tensor), tensor) for tensor in saved])
        return tuple(aliases.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        rest = zip(ctx.temporaries, cotangents[ctx.outputs :], strict=True)
        d_saved = {position: d for position, d in rest if d is not None}
        is_plain = not (torch.is_grad_enabled() or torch_private.why_autograd_must_differentiate())
        with (
            without_collections(),
            torch_private.without_autocast(),
            torch_private.beneath_autograd() if is_plain else nullcontext(),
        ):
            saved = _saved(ctx)
            for position in reversed(ctx.spares):
                spare = saved.pop()
                if isinstance(saved[position], Spoiled):
                    saved[position] = spare
            return None, *ctx.backward_function(cotangents[: ctx.outputs], d_saved, saved)


def _saved(ctx: Any) -> list[Tensor | Spoiled]:
    if ctx.retains and ctx.retained is None:
        ctx.retained = torch_private.saved_unchecked(ctx)
    try:
        return list(ctx.saved_tensors)
    except RuntimeError as error:
        try:
            tensors = ctx.retained or torch_private.saved_unchecked(ctx)
        except RuntimeError:
            return [Spoiled(str(error))] * len(ctx.versions)
        if torch.is_grad_enabled():
            raise  # unchecked tensors have no history, which a second derivative needs
        return [*map(_unless_edited, tensors, ctx.versions)]


def _unless_edited(tensor: Tensor, expected: int) -> Tensor | Spoiled:
    version = torch_private.version(tensor)
    if version == expected:
        return tensor
    return Spoiled(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(tensor.shape)}] is at version {version}; "
        f"expected version {expected} instead."
    )
