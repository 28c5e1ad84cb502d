"""Makes scopes of modules and optimizer steps."""

import sys
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...patches import patch
from ...store import Role, ScopeKind
from ..journal.scopes import Frame
from ..state.gate import unoverridden
from ..state.state import State, Watcher
from .module_names import ModuleNames

_MODULE = ScopeKind.MODULE.value


class Modules(Watcher):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.names = ModuleNames(state.journal.texts, state.tracker)
        self._listed = WeakIdKeyDictionary()
        """The optimizers whose parameters have been listed."""
        self._running: list[Module] = []
        self._updates: list[Frame] = []

    def install(self, undo: ExitStack) -> None:
        # Global hooks would do, but `torch.compile` warns of them and Ctrl-C skips them.
        owner, name = torch_private.MODULE_ENTRY
        call, gate, stacks = getattr(owner, name), self._gate, self._stacks

        @wraps(call)
        def call_in_scope(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not gate.records():
                return call(module, *args, **kwargs)
            frame, landing = self._enter(module), stacks.landing
            if self._scopes.backward is None:
                stacks.landing = sys._getframe(), frame.stack
            try:
                result = call(module, *args, **kwargs)
            except BaseException as error:
                self._scopes.leave(frame, error)
                raise
            finally:
                stacks.landing = landing
                self._running.pop()
            self._scopes.leave(frame)
            return result

        patch(undo, owner, name, call_in_scope)
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        # An exception skips an optimizer's other hook, but not the profiler's label around it.
        leave_label = record_function.__exit__

        @wraps(leave_label)
        def leave_update(*args: Any) -> Any:
            if not is_dynamo_compiling() and args[0].name.startswith("Optimizer.step#"):
                self._after_update(args[2])
            return leave_label(*args)

        patch(undo, record_function, "__exit__", leave_update)

    @unoverridden
    def _enter(self, module: Module) -> Frame:
        running = self._running
        known = self.names.of(module, running[0] if running else None)
        if not running:
            self.names.name_tensors(known)
        stack = self._scopes.place(sys._getframe(3))[0]
        running.append(module)
        return self._scopes.enter(Frame(_MODULE, known.name, stack, detail=known.kind))

    @unoverridden
    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self._gate.records():
            name, stack = (
                self._journal.texts[type(optimizer).__name__],
                self._scopes.place(sys._getframe())[0],
            )
            frame = self._scopes.enter(Frame(ScopeKind.OPTIMIZER.value, name, stack))
            self._updates.append(frame)
            if optimizer not in self._listed:
                self._listed[optimizer] = True
                parameters = (p for group in optimizer.param_groups for p in group["params"])
                for slot, parameter in enumerate(p for p in parameters if not is_lazy(p)):
                    entry = self._tracker.peek(parameter) or self._tracker.read(parameter)
                    self._scopes.add_port(self._scopes.row(), Role.ARGUMENT, slot, entry.value)

    def _after_update(self, error: BaseException | None) -> None:
        if self._gate.follows():
            if self._updates:
                self._scopes.leave(self._updates.pop(), error)
            self._training.updated()
