"""Ties each autograd node to the forward step that made it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..recording import NONE, OperandFlag, StepFlag
from ..torch_private import (
    past_overrides,
    saved_attributes,
    saved_tensors,
    sequence_number,
    view_base,
)
from .journal import Journal
from .scopes import Frame
from .tracker import Tracker

Edges = Sequence[tuple[Any, int]]

Made = tuple[int, Frame, int, list[int]]
"""A step, its frame and stack, and its rows of `Operands`."""

_OUTPUT = OperandFlag.OUTPUT.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value
_SAVED = OperandFlag.SAVED.value
_DIFFERENTIABLE = StepFlag.DIFFERENTIABLE.value
_EDGES = "gradwalk_edges"
_MOST_WRAPPED = 1 << 16


class Link(NamedTuple):
    """What a backward node differentiates: a step, or the whole scope `frame` if `step` is NONE."""

    step: int
    frame: Frame
    stack: int
    inputs: Sequence[int]
    """For a node, only the values that required a gradient."""
    outputs: Sequence[int]


new_link = partial(tuple.__new__, Link)
"""From a tuple of its fields, in a third of the time."""


class Links:
    """Autograd gives an output its node only after the dispatch mode has returned it, so the
    outputs of the last step wait here until the recorder is next called."""

    def __init__(self, journal: Journal, tracker: Tracker) -> None:
        self._tracker = tracker
        self._key = object()
        self._steps, self._operands = journal.steps, journal.operands.hot
        self.waiting: tuple[Made, Tensor | list[Tensor], Tensor | None] | None = None
        """The step, its outputs, and the tensor that it changed in place."""
        self._wrapped: dict[int, Link] = {}

    def of(self, node: Any) -> Link | None:
        link = node.metadata.get(self._key)
        return self._wrapped.get(sequence_number(node)) if link is None and self._wrapped else link

    def attach(self, node: Any, link: Link) -> None:
        node.metadata[self._key] = link
        self.edges(node)

    def edges(self, node: Any) -> Edges:
        """A node's `next_functions`. Every node that the recorder touches must come through here.

        PyTorch frees a chain of nodes that have Python objects recursively, so a long one overflows
        the stack. Held through tuples, the chain is freed by Python, which limits the depth.
        """
        metadata = node.metadata
        edges = metadata.get(_EDGES)
        if edges is None:
            edges = metadata[_EDGES] = node.next_functions
        return edges

    def attach_by_number(self, number: int, link: Link) -> None:
        """Under `torch.func` the node belongs to a wrapper that the recorder never sees."""
        if len(self._wrapped) > _MOST_WRAPPED:
            del self._wrapped[next(iter(self._wrapped))]
        self._wrapped[number] = link._replace(inputs=())
        self._mark_differentiable(link.step)

    def settle(self) -> None:
        if self.waiting is not None:
            with past_overrides():
                self.settle_in_handler()

    def settle_in_handler(self) -> None:
        """There must be a step waiting."""
        (step, frame, stack, rows), outputs, written = self.waiting  # pyright: ignore
        self.waiting = None
        inputs = results = ()
        for at in range(2, len(rows), 3):
            if rows[at] == _OUTPUT:
                results += (rows[at - 1],)
            elif rows[at] & _REQUIRES_GRAD:
                inputs += (rows[at - 1],)
        link = new_link((step, frame, stack, inputs, results))
        if written is not None and (base := view_base(written)) is not None:
            self._settle_through_view(link, base)
        elif len(results) != 1:
            self._settle_several(link, outputs, rows)
        elif (node := _history(outputs[0] if type(outputs) is list else outputs)) is not None:
            self._claim(node, link, rows)

    def _settle_several(self, link: Link, outputs: Any, rows: list[int]) -> None:
        by_node: dict[Any, list[int]] = {}
        for tensor, value in zip(outputs, link.outputs, strict=True):
            if (node := _history(tensor)) is not None:
                values = by_node.setdefault(node, [])
                values += [NONE] * (tensor.output_nr + 1 - len(values))
                values[tensor.output_nr] = value
        for node, values in by_node.items():
            self._claim(node, new_link((*link[:-1], tuple(values))), rows)

    def _settle_through_view(self, link: Link, base: Tensor) -> None:
        """The node is the base's: it takes and gives the gradient of the whole base."""
        if (node := _history(base)) is not None and self._key not in node.metadata:
            inputs = link.inputs
            if node.next_functions[0][0] is not None:
                inputs = [self._tracker.last_value(base), *inputs[1:]]
            self.attach(node, link._replace(inputs=inputs, outputs=()))
            self._mark_differentiable(link.step)

    def _claim(self, node: Any, link: Link, rows: list[int]) -> None:
        metadata = node.metadata
        if metadata.setdefault(self._key, link) is link:
            metadata[_EDGES] = node.next_functions
            self._mark_differentiable(link.step)
            if saved_attributes(type(node)):
                self._mark_saved(node, link.step, rows)

    def _mark_saved(self, node: Any, step: int, rows: list[int]) -> None:
        operands = self._operands
        stop = len(operands)
        while operands[stop - 3] != step:  # Events may have followed.
            stop -= 3
        for tensor in saved_tensors(node):
            value = self._tracker.last_value(tensor)
            for at in range(stop - len(rows) + 1, stop, 3):
                if operands[at] == value:
                    operands[at + 1] |= _SAVED

    def _mark_differentiable(self, step: int) -> None:
        steps = self._steps
        steps.hot[(step - steps.base + 1) * steps.width - 1] |= _DIFFERENTIABLE


def _history(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base has changed in a way that autograd forbids.
        return None
