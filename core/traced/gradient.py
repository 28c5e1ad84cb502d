"""`differentiate`: a graph's joint graph, `f` and `df`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from .. import torch_private
from ..autodiff.halves import halves, joint
from ..exceptions import OperatorError
from ..ir.nodes import Mask
from ..observer import Residuals
from .runnable import Graph, map_residuals


class Gradient:
    """The derivative of a graph, with respect to the inputs at `wrt`."""

    def __init__(self, graph: Graph, mask: Mask, residuals: Residuals) -> None:
        block, parted = graph.block, halves(graph.block, mask, residuals)
        self._graph = replace(graph, residuals=residuals)
        self.wrt = [position for position, needed in enumerate(mask) if needed]
        self.joint = Graph(joint(block, mask, residuals), forward=block)
        """Takes the inputs, then the output cotangents. Gives the outputs, then the gradients."""
        self.f = Graph(parted.f, graph.captures, graph.arguments, forward=block)
        """Takes the graph's arguments. Returns its outputs, then the temporaries for `df`."""
        self.df = Graph(parted.df, forward=block)
        """Takes `[output cotangents][temporary cotangents][saved inputs][saved outputs]`."""
        self.vjps = parted.cotangents
        """The outputs of `f` whose cotangents `df` takes. Any of them may be None."""
        self.captured_inputs = parted.saved_inputs
        """Positions in `f.inputs(*args)`."""
        self.captured_outputs = parted.saved_outputs
        """Positions in `f(*args)`."""

    def __call__(self, *args: Any) -> Any:
        """Runs the graph so that autograd flows through, with this policy for residuals."""
        return self._graph(*args)

    def residual_bytes(self, *args: Any) -> int:
        """Runs `f`, and measures the memory that `df` needs besides that of the inputs."""
        with torch.no_grad():
            outputs = self.f(*args)
        held: list[Tensor] = []
        map_residuals([outputs[p] for p in self.captured_outputs], Tensor, held.append)
        sizes = {torch_private.storage_id(each): each.untyped_storage().nbytes() for each in held}
        inputs = {*map(torch_private.storage_id, self.f.inputs(*args))}
        return sum(size for memory, size in sizes.items() if memory not in inputs)


def differentiate(
    graph: Graph, wrt: int | Sequence[int] | None = None, residuals: Residuals = "save"
) -> Gradient:
    """`wrt` lists positions among the graph's inputs; the gradients come in the inputs' order.

    By default it is each floating or complex argument, and each capture that requires a gradient.
    """
    if not isinstance(graph, Graph) or graph.forward:
        raise OperatorError("differentiate", "graph must be a result of trace")
    if residuals not in get_args(Residuals):
        problem = f"residuals must be 'save' or 'recompute', but is {residuals!r}"
        raise OperatorError("differentiate", problem)
    inputs = graph.block.inputs
    if wrt is None:
        arguments = inputs[: len(inputs) - len(graph.captures)]
        mask = [value.differentiable for value in arguments]
        return Gradient(graph, (*mask, *(each.requires_grad for each in graph.captures)), residuals)
    positions = wrt if isinstance(wrt, Sequence) else [wrt]
    for position in positions:
        if type(position) is not int or not 0 <= position < len(inputs):
            problem = f"wrt holds {position!r}, but the inputs are 0 to {len(inputs) - 1}"
            raise OperatorError("differentiate", problem)
        if not inputs[position].differentiable:
            problem = f"wrt holds {position}, but that input is {inputs[position].type}"
            raise OperatorError("differentiate", problem)
    return Gradient(graph, tuple(p in positions for p in range(len(inputs))), residuals)
