"""Runs the backward of one iteration or branch of a direct call, and tells the observer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..ir.codegen import compiled, node_function
from ..ir.control import Groups, Operator
from ..ir.nodes import Node, Op, Value
from ..ir.ops import Pullback, accumulate
from ..observer import Observer

if TYPE_CHECKING:
    from .variants import Variant

CONTEXT = Value("context", "context")
"""The value by which a backward reaches its `Context`. It is always the first residual."""


class Frame(NamedTuple):
    """What one run of a body leaves for its backward. It holds no tensor."""

    variant: "Variant"
    saved: list[int]
    """Positions in `Context.residuals`."""
    marks: Sequence[Any]
    """The observer's mark for each entry of the tape."""
    scope: Any
    call: Any


class Context:
    """One backward pass through an outermost call."""

    def __init__(
        self, residuals: list[Any], vjps: dict[int, Tensor], observer: Observer | None
    ) -> None:
        self.residuals = residuals
        self.vjps = vjps
        """Of the residuals. A tensor may be in several frames: the first to run takes its vjp."""
        self.observer = observer

    def backward(self, frame: Frame, cotangents: dict[int, Any]) -> Sequence[Any]:
        """From the cotangents of a block's outputs, by position, to its inputs' gradients."""
        derivative, saved, vjps = frame.variant.derivative, frame.saved, self.vjps
        args = [*map(cotangents.get, derivative.given)]
        if vjps:
            args += [vjps.pop(saved[position], None) for position in derivative.seeded]
        else:
            args += [None] * len(derivative.seeded)
        args += map(self.residuals.__getitem__, saved)
        if self.observer is None:
            return compiled(derivative.backward)(*args)
        return _observed(frame, args, self.observer)


class Replay(Op):
    """`replay(context, frame, *cotangents, *sums)` is the backward of whichever variant ran."""

    name = "replay"
    returns_sequence = True

    def __init__(self, given: Sequence[int], needed: Groups, carries: int) -> None:
        self._given = given
        self._needed = [position for group in needed for position in group]
        self._carries = carries

    def function(self, blocks: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        return self._run

    def _run(self, context: Context, frame: Frame, *args: Any) -> list[Any]:
        count, observer = len(self._given), context.observer
        sums = args[count:]
        if observer:
            if not context.vjps and all(cotangent is None for cotangent in args[:count]):
                return [*[None] * (len(self._needed) - len(sums)), *sums]
            observer.rewind_to(frame.scope)
        found = context.backward(frame, dict(zip(self._given, args, strict=False)))
        # A variant's inputs end with the captures that were known when it ran.
        known = len(found)
        gradients = [found[position] if position < known else None for position in self._needed]
        if sums:
            gradients[-len(sums) :] = map(accumulate, sums, gradients[-len(sums) :])
        if observer:
            if self._carries:
                observer.carry_gradients(frame.scope, found[: self._carries])
            observer.rewind_to(frame.call)
        return gradients


def _observed(frame: Frame, args: Sequence[Any], observer: Observer) -> list[Any]:
    """What the compiled backward does, a node at a time."""
    block, positions = frame.variant.derivative.backward, frame.variant.captured.positions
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
        elif mark is not None and isinstance(node.op, Operator):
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
    node: Node, function: Callable[..., Any], args: Sequence[Any], observer: Observer, step: Any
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


def _for_tensors(values: Sequence[Value], by_position: dict[int, Any]) -> list[Any]:
    return [by_position.get(position) for position, value in enumerate(values) if value.is_tensor]
