"""Makes a scope of each backward pass."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...patches import Patch
from ...store import NONE, Role, ScopeFlag, ScopeKind
from ..journal.live_scope import LiveScope
from ..state.gate import unoverridden
from ..state.state import RunWatcher, State
from ..tensors.uses import Use
from .mirror import Gradients, Mirror
from .node_hooks import NodeHooks


class Passes(RunWatcher):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._count = self._depth = 0
        self.mirror: Mirror | None = None
        self._hooks: NodeHooks | None = None

    def install(self, undo: ExitStack) -> None:
        Patch.ENGINE.wrap(undo, lambda engine: partial(self._run, engine))

    def _run(self, engine: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gate, training = self._gate, self._training
        if not gate.follows() or (not gate.paused and torch_private.is_tracing()):
            return engine(outputs, *args, **kwargs)
        self._links.settle()
        seeds, retain_graph, create_graph, inputs = args[:4]
        trains, accumulates = not (self._depth or create_graph), kwargs.get("accumulate_grad", True)
        if trains:
            training.before_pass()
        number, row, leaves = self._count, NONE, {}
        self._count += 1
        self._depth += 1
        try:
            if gate.paused:
                result = engine(outputs, *args, **kwargs)
                leaves = self._leaves_of(outputs) if trains and training.stops else leaves
            else:
                name = self._journal.texts["backward" if accumulates else "grad"]
                scope = LiveScope(ScopeKind.PASS.value, name, index=number)
                scope.flags = ScopeFlag.BACKWARD.value
                scope.flags |= ScopeFlag.CREATE_GRAPH.value * bool(create_graph)
                scope.flags |= ScopeFlag.RETAIN_GRAPH.value * bool(retain_graph)
                run = partial(engine, outputs, *args, **kwargs)
                asked = () if accumulates else inputs
                result, leaves = self._record(scope, run, outputs, seeds, asked)
                row = scope.row
        finally:
            self._depth -= 1
        if trains and (row != NONE or training.stops):
            with torch_private.past_overrides():
                gradients = [leaf.grad for leaf in leaves.values()] if accumulates else result
            training.sum_up_pass(row, _tensors(outputs), _tensors(gradients))
        if trains:
            training.after_pass()
        return result

    def _record(
        self, scope: LiveScope, run: Callable[[], Any], outputs: Any, seeds: Gradients, inputs: Any
    ) -> tuple[Any, dict[int, Tensor]]:
        """The engine's result, and the leaves that it reached."""
        scopes, outer, state = self._scopes, self._hooks, (self.mirror, self._scopes.backward)
        scope.stack = scopes.place(sys._getframe())[0]
        scope.forward = scopes.current.forward or scopes.current
        losses = [self._value(output, Use.COMPUTES) for output in outputs]
        values = [self._value(seed, Use.COMPUTES) for seed in seeds]
        scopes.enter(scope)
        scopes.add_ports(scopes.row(), Role.RECEIVED, values, losses)
        mirror = self.mirror = Mirror(self._state, scope)
        hooks = NodeHooks(self._state, mirror)
        self._hooks, undo = hooks, ExitStack()
        try:
            if outer:
                outer.suspended = True
            hooks.install(undo, [_node_of(output) for output in outputs])
            # The engine would run a GPU's nodes on threads of its own.
            if torch.accelerator.current_accelerator() is not None:
                undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            result = run()
            mirror.close()
            self._hand_over(scope, inputs, result or ())
            scopes.leave(scope)
        except BaseException as error:
            refused = [self._value(tensor, Use.NOTHING) for tensor in _needing_no_gradient(inputs)]
            roots = [value for value in refused or losses if value != NONE]
            scopes.raised(error, mirror.received if hooks.running else roots)
            scopes.leave(scope, error)
            raise
        finally:
            undo.close()
            self._hooks, (self.mirror, scopes.backward) = outer, state
            if outer:
                outer.suspended = False
        if outer:  # A reentrant checkpoint's pass. It also makes leaves of its inputs.
            own = hooks.leaves.items()
            outer.leaves |= {key: leaf for key, leaf in own if isinstance(leaf, torch.nn.Parameter)}
        return result, hooks.leaves

    @unoverridden
    def _hand_over(self, scope: LiveScope, inputs: Any, gradients: Gradients) -> None:
        for slot, (primal, gradient) in enumerate(zip(inputs, gradients, strict=False)):
            if gradient is not None:
                asked = self._ledger.last_value(primal) if isinstance(primal, Tensor) else NONE
                value = self._value(gradient, Use.COMPUTES)
                self._scopes.add_port(scope.row, Role.HANDED, slot, value, asked)

    def _leaves_of(self, outputs: Any) -> dict[int, Tensor]:
        waiting, seen = [_node_of(output) for output in outputs], set()
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                waiting += [following for following, _ in self._links.edges(node)]
        return {id(n): n.variable for n in seen if type(n) is torch_private.AccumulateGrad}


@unoverridden
def _node_of(output: Any) -> Any:
    return output.grad_fn if isinstance(output, Tensor) else output.node


@unoverridden
def _needing_no_gradient(inputs: Any) -> list[Tensor]:
    return [tensor for tensor in _tensors(inputs) if not tensor.requires_grad]


def _tensors(items: Any) -> list[Tensor]:
    return [item for item in items if isinstance(item, Tensor)]
