"""Hooks the nodes of one backward pass, which gives the gradients that really flowed."""

from collections.abc import Sequence
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor

from ..recording import NONE, ScopeKind
from ..torch_private import AccumulateGrad, past_overrides, saved_tensors, set_mode_installed
from .gate import unoverridden
from .links import Edges, Link
from .mirror import Gradients, Mirror
from .parts import Parts, Watcher
from .scopes import Frame

_OPERATOR = ScopeKind.OPERATOR.value
_CHANGED_BY_A_MODE = {
    "CumprodBackward0": "cumprod",
    "MaskedFillBackward1": "masked_fill",
    "MaxBackward1": "max",
    "MedianBackward0": "median",
    "MinBackward1": "min",
    "NanmedianBackward0": "nanmedian",
    "ProdBackward0": "prod",
    "ProdBackward1": "prod",
}
"""PyTorch takes another formula for these under any dispatch mode. So each runs without ours, and
is one step."""


class NodeHooks(Watcher):
    """A node is hooked when the first node before it has run, and let go when it has run itself.
    So hooks die young, which spares the garbage collector."""

    def __init__(self, parts: Parts, mirror: Mirror) -> None:
        super().__init__(parts)
        self._mirror = mirror
        self._hooked: dict[Any, tuple[Any, Any]] = {}
        self.running: Frame | None = None
        self.leaves: dict[int, Tensor] = {}
        self.suspended = False
        """While a nested pass runs, which may go through the same nodes."""

    def hook(self, node: Any) -> None:
        if node is not None and node not in self._hooked:
            self._hooked[node] = (
                node.register_prehook(partial(self._before, node)),
                node.register_hook(partial(self._after, node)),
            )

    def remove(self) -> None:
        for before, after in self._hooked.values():
            before.remove()
            after.remove()
        self._hooked.clear()

    def _before(self, node: Any, cotangents: Gradients) -> None:
        if self.suspended or get_ident() != self._gate.recording:
            return
        kind, texts = type(node), self._journal.texts
        name = kind.__name__
        if kind is AccumulateGrad:
            leaf = [self._leaf_value(node.variable)]
            self.running = self._mirror.enter_node(None, texts[name], cotangents, leaf)
            return
        text = texts[node.name() if name == "CppFunction" else name]
        self.running = self._mirror.enter_node(self._links.of(node), text, cotangents)
        if name in _CHANGED_BY_A_MODE:
            set_mode_installed(self._gate.mode, False)

    def _after(self, node: Any, gradients: Gradients, cotangents: Gradients) -> None:
        frame = self.running
        if self.suspended or frame is None or get_ident() != self._gate.recording:
            return
        before, after = self._hooked.pop(node)
        before.remove()
        after.remove()
        kind, mirror = type(node), self._mirror
        if kind is AccumulateGrad:
            leaf = self.leaves[id(node.variable)] = node.variable
            with past_overrides():
                total = None if cotangents[0] is None else leaf.grad
            mirror.leave_node(frame, [total], [self._leaf_value(leaf)], shares=False)
        else:
            if kind.__name__ in _CHANGED_BY_A_MODE:
                set_mode_installed(self._gate.mode, True)
                self._add_whole(node, gradients)
            if frame.kind != _OPERATOR and frame.forward is not None:
                mirror.go_to(frame.forward)
            edges = self._links.edges(node)
            mirror.leave_node(frame, gradients, self._primals(self._links.of(node), edges))
            for following, _ in edges:
                self.hook(following)
        self.running = None

    def _primals(self, link: Link | None, edges: Edges) -> Sequence[int]:
        """The value to which each of a node's gradients belongs."""
        if link is not None:
            if len(link.inputs) == len(edges):
                return link.inputs
            if len(link.inputs) == sum(node is not None for node, _ in edges):
                inputs = iter(link.inputs)
                return [NONE if node is None else next(inputs) for node, _ in edges]
        return [self._output_of(node, slot) for node, slot in edges]

    def _output_of(self, node: Any, slot: int) -> int:
        if type(node) is AccumulateGrad:
            return self._tracker.last_value(node.variable)
        link = None if node is None else self._links.of(node)
        return link.outputs[slot] if link and slot < len(link.outputs) else NONE

    @unoverridden
    def _leaf_value(self, leaf: Tensor) -> int:
        entry = self._tracker.peek(leaf) or self._tracker.read(leaf)
        self._tracker.note_requires_grad(entry, leaf)
        return entry.value

    def _add_whole(self, node: Any, gradients: Gradients) -> None:
        saved = [self._tracker.peek(tensor) for tensor in saved_tensors(node)]
        inputs = [*self._mirror.received, *(entry.value for entry in saved if entry)]
        step = self._journal.steps.count
        outputs = [self._tracker.made(g, step).value for g in gradients if g is not None]
        op = f"autograd.{_CHANGED_BY_A_MODE[type(node).__name__]}_backward.default"
        self._scopes.add_event(op, inputs, outputs, place=self._scopes.backward)
