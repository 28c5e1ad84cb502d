"""Ties each autograd node to the forward step that made it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from ...patches import patch
from ...store import NONE, StepFlag
from ...torch_private import (
    SAVED_ATTRIBUTES,
    SLOT_HOOKS_ENTRY,
    past_overrides,
    sequence_number,
    view_base,
)
from ..journal.journal import Journal
from ..journal.scopes import Frame
from ..tensors.storages import Handle
from ..tensors.tracker import Tracker
from .gate import Gate
from .saved_operands import Call, Saved

Edges = Sequence[tuple[Any, int]]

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


AnyLink = tuple[int, Frame, int, Sequence[int], Sequence[int]]
"""A `Link`, or its fields in a plain tuple, which is several times quicker to make."""


class Links:
    """Autograd gives an output its node only after the tap has returned it, so the
    outputs of the last step wait here until the recorder is next called. They wait weakly, so that
    they die when they would without the recorder."""

    def __init__(self, journal: Journal, tracker: Tracker, gate: Gate) -> None:
        self._tracker, self._gate = tracker, gate
        self._key = object()
        self._steps, self._saved = journal.steps, Saved(journal.operands.hot, tracker)
        self.waiting: tuple[AnyLink, Any, ref[Tensor] | None, Call, bool] | None = None
        """The arguments of `wait`, with the base in place of the view that was written to."""
        self._wrapped: dict[int, Link] = {}

    def install(self, undo: ExitStack) -> None:
        register = getattr(*SLOT_HOOKS_ENTRY)

        def settle_and_register(*args: Any, **kwargs: Any) -> None:
            """Reading the slot while its hook is packing would crash the process."""
            if self._gate.is_owner():
                self.settle()
            register(*args, **kwargs)

        patch(undo, *SLOT_HOOKS_ENTRY, settle_and_register)
        self._saved.install(undo)

    def of(self, node: Any) -> AnyLink | None:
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
        """Under `torch.func` or a subclass, the node belongs to a wrapper that the tap misses."""
        if len(self._wrapped) > _MOST_WRAPPED:
            del self._wrapped[next(iter(self._wrapped))]
        self._wrapped[number] = link._replace(inputs=())
        self._mark_differentiable(link.step)

    def wait(
        self, link: AnyLink, outputs: Any, written: Tensor | None, call: Call, made_node: bool
    ) -> None:
        """`outputs` is a tensor or a list. `written` is the one that the step changed in place."""
        base = None if written is None else view_base(written)
        weak = list(map(_weakly, outputs)) if type(outputs) is list else _weakly(outputs)
        self.waiting = (link, weak, None if base is None else _weakly(base), call, made_node)

    def settle(self) -> None:
        if self.waiting is not None:
            with past_overrides():
                self.settle_in_handler()

    def settle_in_handler(self) -> None:
        """There must be a step waiting."""
        link, weak, base, call, made_node = self.waiting  # pyright: ignore[reportGeneralTypeIssues]
        self.waiting = None
        if base is None and type(weak) is list:
            outputs = [output() for output in weak]
            if any(output is not None for output in outputs):
                return self._settle_several(link, outputs, call)
        elif (tensor := (base or weak)()) is not None:  # pyright: ignore[reportCallIssue]
            if base is not None:
                self._settle_through_view(Link._make(link), tensor)
            elif (node := _history(tensor)) is not None:
                self._claim(node, link, call)
            return
        if made_node:  # It has died with its outputs.
            self._mark_differentiable(link[0])

    def _settle_several(self, link: AnyLink, outputs: list[Tensor | None], call: Call) -> None:
        by_node: dict[Any, list[int]] = {}
        for position, tensor in enumerate(outputs):
            if tensor is not None and (node := _history(tensor)) is not None:
                values, slot = by_node.setdefault(node, []), tensor.output_nr
                values += [NONE] * (slot + 1 - len(values))
                values[slot] = link[4][position]
        for node, values in by_node.items():
            self._claim(node, (*link[:4], tuple(values)), call, len(by_node) == 1)

    def _settle_through_view(self, link: Link, base: Tensor) -> None:
        """The node is the base's: it takes and gives the gradient of the whole base."""
        if (node := _history(base)) is not None and self._key not in node.metadata:
            inputs = link.inputs
            if node.next_functions[0][0] is not None:
                inputs = [self._tracker.last_value(base), *inputs[1:]]
            self.attach(node, link._replace(inputs=inputs, outputs=()))
            self._mark_differentiable(link.step)

    def _claim(self, node: Any, link: AnyLink, call: Call, is_only_node: bool = True) -> None:
        metadata = node.metadata
        if metadata.setdefault(self._key, link) is not link:
            return
        metadata[_EDGES] = node.next_functions
        self._mark_differentiable(link[0])
        if SAVED_ATTRIBUTES[type(node)]:
            self._saved.mark(node, call, is_only_node)

    def _mark_differentiable(self, step: int) -> None:
        steps = self._steps
        steps.hot[(step - steps.base + 1) * steps.width - 1] |= _DIFFERENTIABLE


def _weakly(tensor: Tensor) -> ref[Tensor]:
    """A plain reference would hide the tensor's handle from the tracker's short ways."""
    return handle if type(handle := tensor.__weakref__) is Handle else ref(tensor)  # pyright: ignore


def _history(tensor: Tensor) -> Any:
    """The tensor's node. One that has a node is no leaf, so the tracker need not ask."""
    try:
        node = tensor.grad_fn
    except RuntimeError:  # A view whose base has changed in a way that autograd forbids.
        return None
    if node is not None and type(handle := tensor.__weakref__) is Handle:  # pyright: ignore
        handle.entry.requires_grad = True
    return node
