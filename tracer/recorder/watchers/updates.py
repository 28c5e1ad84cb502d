"""Makes a scope of each optimizer step, and counts them, also outside `--passes`."""

import sys
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...patches import Patch
from ...store import Role, ScopeKind
from ..journal.live_scope import LiveScope
from ..state.gate import unoverridden
from ..state.state import RunWatcher, State


class Updates(RunWatcher):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._listed = WeakIdKeyDictionary()
        """The optimizers whose parameters have been listed."""
        self._running: list[LiveScope | None] = []
        """An optimizer may wrap another. One that is not recorded has no scope."""

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(self._before).remove)
        Patch.PROFILER_LABEL.precede(undo, self._after)

    def _before(self, optimizer: Any, *_: Any) -> None:
        if not is_dynamo_compiling() and self._gate.follows():
            self._training.before_update()
            self._running.append(self._enter(optimizer) if self._gate.records() else None)

    @unoverridden
    def _enter(self, optimizer: Any) -> LiveScope:
        scopes, name = self._scopes, self._journal.texts[type(optimizer).__name__]
        stack, number = scopes.place(sys._getframe())[0], self._training.updates_done
        scope = scopes.enter(LiveScope(ScopeKind.OPTIMIZER.value, name, stack, number))
        if optimizer not in self._listed:
            self._listed[optimizer] = True
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            for slot, parameter in enumerate(p for p in parameters if not is_lazy(p)):
                held = self._ledger.peek(parameter) or self._inputs.read(parameter)
                scopes.add_port(scopes.row(), Role.ARGUMENT, slot, held.value)
        return scope

    def _after(self, label: Any, _kind: object, error: BaseException | None, *_: object) -> None:
        if is_dynamo_compiling() or not label.name.startswith("Optimizer.step#"):
            return
        if self._gate.follows() and self._running:
            if scope := self._running.pop():
                self._scopes.leave(scope, error)
            if not self._running:
                self._training.updated()
