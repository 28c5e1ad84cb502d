"""Makes scopes of modules and optimizer steps, and names parameters as `state_dict` does."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private
from ..recording import Role, ScopeKind, ValueFlag
from .gate import Gate, patch
from .journal import Journal
from .scopes import Frame, Scopes
from .tracker import Tracker
from .training import Training

_PARAMETER = ValueFlag.PARAMETER.value


@dataclass
class _Known:
    name: int
    kind: int
    path: str
    """From the root that holds it; empty for a root."""
    variable: bool = False
    """Whether a root is named after a variable, and not just its class."""
    tables: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """The parameters and buffers of it and its descendants, with their prefixes."""


class Modules:
    def __init__(
        self, journal: Journal, tracker: Tracker, scopes: Scopes, training: Training, gate: Gate
    ) -> None:
        self._texts, self._tracker, self._scopes = journal.texts, tracker, scopes
        self._training, self._gate = training, gate
        self._known = WeakIdKeyDictionary()
        self._running: list[Module] = []
        self._updates: list[tuple[int, Frame]] = []

    def install(self, undo: ExitStack) -> None:
        # Global hooks would do, but `torch.compile` warns of them and Ctrl-C skips them.
        owner, name = torch_private.MODULE_ENTRY
        call, gate = getattr(owner, name), self._gate

        @wraps(call)
        def call_in_scope(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or get_ident() != gate.recording:
                return call(module, *args, **kwargs)
            frame = self._enter(module)
            try:
                result = call(module, *args, **kwargs)
            except BaseException as error:
                self._scopes.leave(frame, error)
                raise
            finally:
                self._running.pop()
            self._scopes.leave(frame)
            return result

        patch(undo, owner, name, call_in_scope)
        undo.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_update).remove)

    def assigned(self, variable: str, module: Module) -> None:
        known = self._known.get(module)
        if variable != "self" and (known is None or not (known.path or known.variable)):
            known = self._learn(module, variable.removeprefix("self."))
            known.variable = True
            self._name_tensors(known)

    def _enter(self, module: Module) -> Frame:
        known = self._known.get(module) or self._discover(module)
        if not self._running:
            self._name_tensors(known)
        stack = self._scopes.place(sys._getframe(2))[0]
        self._running.append(module)
        return self._scopes.enter(
            Frame(ScopeKind.MODULE.value, known.name, stack, detail=known.kind)
        )

    def _discover(self, module: Module) -> _Known:
        """A module that was added to its parent late, or a root that no variable names."""
        if self._running and (outer := self._known.get(self._running[0])):
            self._name_tensors(self._learn_below(self._running[0], outer))
        if module not in self._known:
            self._name_tensors(self._learn(module, type(module).__name__))
        return self._known[module]

    def _learn(self, root: Module, name: str) -> _Known:
        known = self._known[root] = _Known(self._texts[name], self._texts[type(root).__name__], "")
        return self._learn_below(root, known)

    def _learn_below(self, top: Module, known: _Known) -> _Known:
        if "_modules" not in vars(top):  # Its `__init__` is still to run.
            return known
        known.tables = []
        above = [known]
        for path, module in top.named_modules(prefix=known.path):
            if module is not top:
                while above[-1] is not known and not path.startswith(above[-1].path + "."):
                    above.pop()
                above.append(_Known(self._texts[path], self._texts[type(module).__name__], path))
                self._known[module] = above[-1]
            prefix = path + "." if path else ""
            for holder in above:
                holder.tables += [(prefix, table) for table in torch_private.own_tensors(module)]
        return known

    def _name_tensors(self, known: _Known) -> None:
        """Done at each outermost call, since `.to()` and loading give tensors new storages."""
        tracker, texts = self._tracker, self._texts
        named = set()
        for prefix, table in known.tables:
            for key, tensor in table.items():
                if isinstance(tensor, Tensor) and id(tensor) not in named and not is_lazy(tensor):
                    named.add(id(tensor))
                    entry, name = tracker.label(tensor), texts[prefix + key]
                    if entry.name != name or not entry.flags & _PARAMETER:
                        tracker.rename(entry, name, _PARAMETER)

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if get_ident() == self._gate.recording:
            name, stack = (
                self._texts[type(optimizer).__name__],
                self._scopes.place(sys._getframe())[0],
            )
            frame = self._scopes.enter(Frame(ScopeKind.OPTIMIZER.value, name, stack))
            self._updates.append((id(optimizer), frame))
            if optimizer not in self._known:
                self._known[optimizer] = None
                parameters = (p for group in optimizer.param_groups for p in group["params"])
                for slot, parameter in enumerate(parameters):
                    entry = self._tracker.peek(parameter) or self._tracker.read(parameter)
                    self._scopes.add_port(self._scopes.row(), Role.ARGUMENT, slot, entry.value)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if get_ident() == self._gate.following:
            if self._updates and self._updates[-1][0] == id(optimizer):
                self._scopes.leave(self._updates.pop()[1])
            self._training.updated()
