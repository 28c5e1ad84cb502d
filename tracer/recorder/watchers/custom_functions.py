"""Makes a scope of each call of a custom autograd Function, and leaves its class alone."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ... import tap_private, torch_private
from ...patches import Patch
from ...recursion import extra_frame
from ...store import NONE, Role, ScopeKind
from ...torch_private import FunctionNode
from ..journal.live_scope import LiveScope
from ..state.gate import unoverridden
from ..state.links import NodeLink
from ..state.state import RunWatcher, State
from ..tensors import unseen
from ..tensors.uses import Use

OnFunction = Callable[[type, tuple[Any, ...]], None]

_PLUMBING = ("gradwalk.", "torch._dynamo", "torch._functorch", "torch._higher_order_ops")


class Functions(RunWatcher):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.on_call: OnFunction | None = None
        """Called with a Function's class and arguments, before its forward runs."""
        self._without_node: NodeLink | None = None
        """The call that has just returned, if its class leaves the context to `setup_context`."""
        self._running: list[Any] = []

    def install(self, undo: ExitStack) -> None:
        look_up, inherited = Patch.FUNCTION_LOOKUP.original(), torch.autograd.Function.setup_context

        def look_up_and_watch(cls: Any, name: str) -> Any:
            found = look_up(cls, name)
            if name == "forward":
                if torch_private.in_function_forward() and self._watches(cls):
                    return wraps(found)(partial(self._forward, cls, found))
            elif name == "setup_context" and self._without_node and found is not inherited:
                return wraps(found)(partial(self._setup_context, found))
            return found

        Patch.FUNCTION_LOOKUP.set(undo, look_up_and_watch)

    def _watches(self, cls: type) -> bool:
        return (
            self._gate.records()
            and tap_private.is_open()
            and not cls.__module__.startswith(_PLUMBING)
            and not torch_private.is_tracing()
        )

    def _forward(self, cls: type, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        node = args[0] if args and isinstance(args[0], FunctionNode) else None
        if node is not None and any(node is running for running in self._running):
            return forward(*args, **kwargs)  # As in `Parent.forward(ctx, x)`.
        given = args if node is None else args[1:]
        self._links.settle()
        if self.on_call:
            self.on_call(cls, given)
        scopes, stack = self._scopes, self._scopes.place(sys._getframe())[0]
        inputs = self._read((*given, *kwargs.values()))
        name = self._journal.texts[cls.__name__]
        scope = scopes.enter(LiveScope(ScopeKind.FUNCTION.value, name, stack))
        scopes.add_ports(scopes.row(), Role.ARGUMENT, inputs)
        self._running.append(node)
        try:
            with extra_frame:
                result = forward(*args, **kwargs)
        except BaseException as error:
            scopes.leave(scope, error)
            raise
        finally:
            self._running.pop()
        outputs = self._read(result if isinstance(result, tuple) else (result,))
        scopes.add_ports(scope.row, Role.RESULT, outputs)
        scopes.leave(scope)
        pairs = zip((*given, *kwargs.values()), inputs, strict=True)
        with torch_private.past_overrides():
            needing = [value for tensor, value in pairs if value != NONE and tensor.requires_grad]
        link = NodeLink(NONE, scope, stack, needing, outputs)
        if node is None:
            self._without_node = link
        else:
            self._attach(node, link)
        return result

    def _setup_context(self, setup: Any, /, *args: Any, **kwargs: Any) -> Any:
        link, self._without_node = self._without_node, None
        result = setup(*args, **kwargs)
        if link is not None and isinstance(args[0], FunctionNode):
            self._attach(args[0], link)
        return result

    @unoverridden
    def _attach(self, node: Any, link: NodeLink) -> None:
        self._links.attach(node, link)
        for tensor in node.dirty_tensors or ():
            unseen.version_bumped(self._ledger, tensor)
        self._scopes.add_ports(link.scope.row, Role.SAVED, self._read(node.to_save or ()))

    @unoverridden
    def _read(self, items: Any) -> list[int]:
        values = []
        for item in items:
            held = self._inputs.read(item, Use.HANDS_OVER) if isinstance(item, Tensor) else None
            if held:
                self._ledger.note_requires_grad(held, item)
            values.append(held.value if held else NONE)
        return values
