"""Records backward passes. Hooks on every node give the gradients that really flowed."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..recording import NONE, Role, ScopeFlag, ScopeKind
from ..torch_private import AccumulateGrad, set_mode_installed
from .gate import Gate, patch
from .journal import Journal
from .links import Link, Links
from .mirror import Gradients, Mirror
from .scopes import Frame, Scopes
from .tracker import Tracker
from .training import Training

_CHANGED_BY_A_MODE = {
    "CumprodBackward0": "aten.cumprod_backward.default",
    "ProdBackward0": "aten.prod_backward.default",
    "ProdBackward1": "aten.prod_backward.dim_int",
}
"""PyTorch takes another formula for these under any dispatch mode, so each runs without ours, as
one step."""


class Passes:
    def __init__(
        self,
        journal: Journal,
        tracker: Tracker,
        scopes: Scopes,
        links: Links,
        training: Training,
        gate: Gate,
    ) -> None:
        self._journal, self._tracker, self._scopes = journal, tracker, scopes
        self._links, self._training, self._gate = links, training, gate
        self._count = self._depth = 0
        self.mirror: Mirror | None = None
        self._nodes: list[Frame] = []
        """The frames of the nodes that are running. A node may run a pass of its own."""
        self._leaves: dict[int, Tensor] = {}

    def install(self, undo: ExitStack) -> None:
        owner, name = torch_private.ENGINE_ENTRY
        patch(undo, owner, name, partial(self._run, getattr(owner, name)))

    def _run(self, engine: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._gate.following or torch_private.is_tracing():
            return engine(outputs, *args, **kwargs)
        self._links.settle()
        seeds, retain_graph, create_graph, inputs = args[:4]
        trains = not (self._depth or create_graph)
        if trains:
            self._training.before_pass()
        accumulates = kwargs.get("accumulate_grad", True)
        name = self._journal.texts["backward" if accumulates else "grad"]
        frame = Frame(ScopeKind.PASS.value, name, index=self._count)
        frame.flags = ScopeFlag.CREATE_GRAPH * create_graph | ScopeFlag.RETAIN_GRAPH * retain_graph
        roots = [output for output in outputs if isinstance(output, Tensor)]
        self._count += 1
        self._depth += 1
        try:
            if self._gate.paused:
                result = engine(outputs, *args, **kwargs)
                if trains and self._training.stops:
                    nodes = _nodes_of(outputs)
                    self._leaves = {id(n): n.variable for n in nodes if type(n) is AccumulateGrad}
            else:
                run = partial(engine, outputs, *args, **kwargs)
                result = self._record(frame, run, outputs, seeds, () if accumulates else inputs)
            leaves = list(self._leaves.values())
        finally:
            self._depth -= 1
            if not self._depth:
                self._leaves = {}
        if trains:
            gradients = [leaf.grad for leaf in leaves] if accumulates else result
            self._training.after_pass(frame.row, roots, [g for g in gradients if g is not None])
        return result

    def _record(
        self, frame: Frame, run: Callable[[], Any], outputs: Any, seeds: Gradients, inputs: Any
    ) -> Any:
        scopes, outer = self._scopes, (self.mirror, self._scopes.backward, len(self._nodes))
        frame.stack = scopes.place(sys._getframe())[0]
        frame.forward = scopes.current.forward or scopes.current
        losses = [self._value(output) for output in outputs]
        values = [self._value(seed) for seed in seeds]
        frame.flags |= ScopeFlag.BACKWARD.value
        scopes.enter(frame)
        for slot, (seed, loss) in enumerate(zip(values, losses, strict=False)):
            if seed != NONE:
                scopes.add_port(scopes.row(), Role.RECEIVED, slot, seed, loss)
        mirror = self.mirror = Mirror(self._journal, self._tracker, scopes, frame)
        hooks = self._hook(outputs)
        try:
            # The engine would run a GPU's nodes on threads of its own.
            with torch.autograd.set_multithreading_enabled(False):
                result = run()
            mirror.close()
            for slot, (primal, gradient) in enumerate(zip(inputs, result or (), strict=False)):
                if gradient is not None:
                    entry = self._tracker.peek(primal) if isinstance(primal, Tensor) else None
                    value = self._value(gradient)
                    scopes.add_port(
                        scopes.row(), Role.HANDED, slot, value, entry.value if entry else NONE
                    )
            scopes.leave(frame)
            return result
        except BaseException as error:
            in_node = len(self._nodes) > outer[2]
            scopes.raised(error, mirror.received if in_node else [v for v in losses if v != NONE])
            scopes.leave(frame, error)
            raise
        finally:
            self.mirror, scopes.backward = outer[:2]
            del self._nodes[outer[2] :]
            for hook in hooks:
                hook.remove()

    def _value(self, tensor: Any) -> int:
        return self._tracker.read(tensor).value if isinstance(tensor, Tensor) else NONE

    def _hook(self, outputs: Any) -> list[Any]:
        hooks, texts, mirror = [], self._journal.texts, self.mirror
        for node, edges in _nodes_of(outputs).items():
            kind = type(node)
            if kind is AccumulateGrad:
                name = "AccumulateGrad"
                before = partial(self._accumulating, mirror, node.variable, texts[name])
                after = partial(self._accumulated, mirror, node.variable)
            else:
                name, link = kind.__name__, self._links.of(node)
                name = node.name() if name == "CppFunction" else name
                before = partial(self._before, mirror, link, texts[name])
                after = partial(self._after, mirror, self._primals(link, edges))
            if name in _CHANGED_BY_A_MODE:
                before = partial(self._step_aside, before)
                after = partial(self._step_back, mirror, after, node, _CHANGED_BY_A_MODE[name])
            hooks += (node.register_prehook(before), node.register_hook(after))
        return hooks

    def _primals(self, link: Link | None, edges: Sequence[tuple[Any, int]]) -> Sequence[int]:
        """The value to which each of a node's gradients belongs."""
        nodes = [node for node, _ in edges if node is not None]
        if link is not None and len(nodes) == len(link.inputs):
            if len(nodes) == len(edges):
                return link.inputs
            inputs = iter(link.inputs)
            return [NONE if node is None else next(inputs) for node, _ in edges]
        return [self._output_of(node, slot) for node, slot in edges]

    def _output_of(self, node: Any, slot: int) -> int:
        if type(node) is AccumulateGrad:
            entry = self._tracker.peek(node.variable)
            return entry.value if entry else NONE
        link = None if node is None else self._links.of(node)
        return link.outputs[slot] if link and slot < len(link.outputs) else NONE

    def _is_mine(self, mirror: Mirror) -> bool:
        """A hook also fires for other passes through its node: nested, hidden, or a thread's."""
        return mirror is self.mirror and get_ident() == self._gate.recording

    def _before(self, mirror: Any, link: Link | None, name: int, cotangents: Gradients) -> None:
        if self._is_mine(mirror):
            self._nodes.append(mirror.enter_node(link, name, cotangents))

    def _after(self, mirror: Any, primals: Sequence[int], gradients: Gradients, _: Any) -> None:
        if self._is_mine(mirror):
            frame = self._nodes.pop()
            if frame.kind != ScopeKind.OPERATOR:
                mirror.go_to(frame.forward)
            mirror.leave_node(frame, gradients, primals)

    def _accumulating(self, mirror: Any, leaf: Tensor, name: int, cotangents: Gradients) -> None:
        if self._is_mine(mirror):
            self._nodes.append(mirror.enter_node(None, name, cotangents, [self._leaf_value(leaf)]))

    def _leaf_value(self, leaf: Tensor) -> int:
        entry = self._tracker.peek(leaf) or self._tracker.read(leaf)
        if not entry.requires_grad:
            self._tracker.needs_gradient(entry, leaf)
        return entry.value

    def _accumulated(self, mirror: Any, leaf: Tensor, _: Any, cotangents: Gradients) -> None:
        if not self._is_mine(mirror):
            return
        total = None if cotangents[0] is None else leaf.grad
        mirror.leave_node(self._nodes.pop(), [total], [self._leaf_value(leaf)], shares=False)
        # A reentrant checkpoint makes leaves of its inputs.
        if self._depth == 1 or isinstance(leaf, torch.nn.Parameter):
            self._leaves[id(leaf)] = leaf

    def _step_aside(self, before: Callable[[Gradients], None], cotangents: Gradients) -> None:
        before(cotangents)
        set_mode_installed(self._gate.mode, False)

    def _step_back(
        self,
        mirror: Any,
        after: Any,
        node: Any,
        op: str,
        gradients: Gradients,
        cotangents: Gradients,
    ) -> None:
        set_mode_installed(self._gate.mode, True)
        if self._is_mine(mirror):
            saved = [self._tracker.peek(tensor) for tensor in torch_private.saved_tensors(node)]
            inputs = [*mirror.received, *(entry.value for entry in saved if entry)]
            step = self._journal.steps.count
            outputs = [self._tracker.made(g, step).value for g in gradients if g is not None]
            self._scopes.add_event(op, inputs, outputs, place=self._scopes.backward)
        after(gradients, cotangents)


def _nodes_of(outputs: Any) -> dict[Any, Sequence[tuple[Any, int]]]:
    """Every node behind these tensors or gradient edges, with its own edges."""
    waiting = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    nodes: dict[Any, Sequence[tuple[Any, int]]] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes[node] = edges = node.next_functions
            waiting += [following for following, _ in edges]
    return nodes
