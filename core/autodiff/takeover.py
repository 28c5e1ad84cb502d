"""The one autograd node that runs a `df`.

Residuals are outputs of the node too, and pass through `save_for_backward`. So autograd notices an
edit in place, and frees them. And when `df` itself is differentiated, their cotangents come back to
this node as the temporary vjps.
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
"""Takes the outputs' cotangents, the saved tensors' vjps by position, and the saved tensors.
Gives a gradient for each input."""


class Spoiled:
    """Stands for a saved tensor that was edited or freed. As in eager, only using it raises."""

    def __init__(self, message: str) -> None:
        self._message = message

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


@contextmanager
def without_collections() -> Iterator[None]:
    """A long loop makes many small objects and no cycle. Searching them can cost a third more."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True)
class Job:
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


def take_over(job: Job) -> Sequence[Tensor]:
    """Aliases of the outputs, whose gradients `job.backward` takes to the inputs."""
    results: Any = ControlFlow.apply(job, *job.inputs)
    return results[: len(job.outputs)]


class ControlFlow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = job.outputs, job.saved
        known = {id(tensor) for tensor in (*inputs, *outputs)}
        temporaries = [position for position in job.active if id(saved[position]) not in known]
        ctx.backward_function, ctx.outputs = job.backward, len(outputs)
        ctx.temporaries, ctx.spares = temporaries, [*job.spares]
        ctx.retains, ctx.retained = job.retains, None
        ctx.set_materialize_grads(False)
        aliases = {id(t): t.detach() for t in (*outputs, *map(saved.__getitem__, temporaries))}
        # Autograd cannot know that two of these share memory. As views, they refuse to be edited.
        sharing = Counter(map(torch_private.storage_id, (*inputs, *outputs)))
        for output in outputs:
            if sharing[torch_private.storage_id(output)] > 1:
                aliases[id(output)] = aliases[id(output)].view_as(output)
        saved = [*saved, *job.spares.values()]
        ctx.versions = [*map(torch_private.version, saved)]
        ctx.save_for_backward(*[aliases.get(id(tensor), tensor) for tensor in saved])
        return tuple(aliases.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        rest = zip(ctx.temporaries, cotangents[ctx.outputs :], strict=True)
        vjps = {position: vjp for position, vjp in rest if vjp is not None}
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
            return None, *ctx.backward_function(cotangents[: ctx.outputs], vjps, saved)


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
