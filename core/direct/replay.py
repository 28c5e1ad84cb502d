"""Runs the backward of one iteration or branch of a direct call, and tells the observer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..autodiff.derivative import Derivative
from ..ir.codegen import compiled, node_function
from ..ir.control import ControlOp
from ..ir.nodes import Function, Node, Var
from ..ir.ops import Primitive, Pullback, accumulate
from ..observer import Observer

CONTEXT = Var("context", "context")
"""The residual by which a backward reaches its `ReplayContext`."""


class DirectFrame(NamedTuple):
    """What one run of a body leaves for its backward. It holds no tensor."""

    derivative: Derivative
    positions: dict[Node, int]
    """The entry of the tape that each forward node stands for."""
    saved: list[int]
    """Positions in `ReplayContext.residuals`."""
    marks: Sequence[Any]
    """The observer's mark for each entry of the tape."""
    scope: Any
    call: Any
    """Its marks for this iteration or branch, and for the call around it."""


class ReplayContext:
    """One backward pass through an outermost call."""

    def __init__(
        self, residuals: list[Any], d_saved: dict[int, Tensor], observer: Observer | None
    ) -> None:
        self.residuals = residuals
        self.d_saved = d_saved
        """Their cotangents. If frames share a residual, only the first to run takes that."""
        self.observer = observer

    def backward(self, frame: DirectFrame, cotangents: dict[int, Any]) -> Sequence[Any]:
        """From the cotangents of a block's outputs, by position, to its inputs' gradients."""
        derivative, saved, d_saved = frame.derivative, frame.saved, self.d_saved
        args = [*map(cotangents.get, derivative.given)]
        args += [d_saved.pop(saved[position], None) for position in derivative.seeded]
        args += map(self.residuals.__getitem__, saved)
        if self.observer is None:
            return compiled(derivative.backward)(*args)
        return _observed(frame, args, self.observer)


def replay_op(given: Sequence[int], needed: Sequence[int], carries: int) -> Primitive:
    """`replay(context, frame, *cotangents, *sums)` is the backward of whichever variant ran."""

    def replay(context: ReplayContext, frame: DirectFrame, *args: Any) -> list[Any]:
        count, observer = len(given), context.observer
        sums = args[count:]
        if observer:
            if not context.d_saved and all(cotangent is None for cotangent in args[:count]):
                return [*[None] * (len(needed) - len(sums)), *sums]
            observer.rewind_to(frame.scope)
        found = context.backward(frame, dict(zip(given, args, strict=False)))
        # A variant's inputs end with the captures that were known when it ran.
        known = len(found)
        gradients = [found[position] if position < known else None for position in needed]
        if sums:
            gradients[-len(sums) :] = map(accumulate, sums, gradients[-len(sums) :])
        if observer:
            if carries:
                observer.carry_gradients(frame.scope, found[:carries])
            observer.rewind_to(frame.call)
        return gradients

    return Primitive("replay", replay, returns_sequence=True)


def _observed(frame: DirectFrame, args: Sequence[Any], observer: Observer) -> list[Any]:
    """What the compiled backward does, a node at a time."""
    block, positions = frame.derivative.backward, frame.positions
    values: dict[Any, Any] = dict(zip(block.inputs, args, strict=True))
    if "functions" not in block.cache:
        block.cache["functions"] = [*map(node_function, block.nodes)]
    for node, function in zip(block.nodes, block.cache["functions"], strict=True):
        inputs, keywords = node.arguments(values.__getitem__)
        if node.no_grad:
            inputs, keywords = node.arguments(lambda value: _detached(values[value]))
        mark = frame.marks[positions[node.origin]] if node.origin in positions else None
        if mark is not None and isinstance(node.op, Pullback):
            results = _announced(node, function, inputs, observer, mark)
        elif mark is not None and isinstance(node.op, ControlOp):
            observer.rewind_to(mark)
            results = function(*inputs)
            if frame.scope is not None:
                observer.rewind_to(frame.scope)
        else:
            results = function(*inputs, **keywords)
        results = results if node.op.returns_sequence else [results]
        values.update(zip(node.outputs, results, strict=False))
    return [values.get(value) for value in block.outputs]


def _detached(item: Any) -> Any:
    return item.detach() if isinstance(item, Tensor) and item.requires_grad else item


def _announced(
    node: Node, function: Function, args: Sequence[Any], observer: Observer, step: Any
) -> Sequence[Any]:
    op, origin = node.op, node.origin
    assert isinstance(op, Pullback) and origin
    given = dict(zip(op.given, args, strict=False))
    if all(cotangent is None for cotangent in given.values()):
        return [None] * len(node.outputs)
    with observer.node(step, _for_tensors(origin.outputs, given)) as gradients:
        results = function(*args)
        gradients += _for_tensors(origin.inputs, dict(zip(op.handed, results, strict=True)))
    return results


def _for_tensors(values: Sequence[Var], by_position: dict[int, Any]) -> list[Any]:
    return [by_position.get(position) for position, value in enumerate(values) if value.is_tensor]
