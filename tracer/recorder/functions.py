"""Makes a scope of each call of a custom autograd Function.

`apply` may be a builtin, and may be bound before recording began, so it is each class's `forward`
that is wrapped.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import torch_private
from ..recording import NONE, Role, ScopeKind
from ..torch_private import FunctionMeta, FunctionNode
from .gate import patch, unoverridden
from .links import Link
from .parts import Parts, Watcher
from .scopes import Frame

OnFunction = Callable[[type, tuple[Any, ...]], None]

_PLUMBING = ("gradwalk.", "torch._dynamo", "torch._functorch", "torch._higher_order_ops")


class Functions(Watcher):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.on_function: OnFunction | None = None
        self._without_node: Link | None = None
        """The call that has just returned, if its class leaves the context to `setup_context`."""
        self._running: list[Any] = []

    def install(self, undo: ExitStack) -> None:
        classes = torch.autograd.Function.__subclasses__()
        for cls in classes:
            classes += cls.__subclasses__()
        for cls in dict.fromkeys(classes):
            self._wrap(undo, cls)
        initialise = FunctionMeta.__init__

        def initialise_and_wrap(cls: Any, *args: Any, **kwargs: Any) -> None:
            initialise(cls, *args, **kwargs)
            self._wrap(undo, cls)

        patch(undo, FunctionMeta, "__init__", initialise_and_wrap)

    def _wrap(self, undo: ExitStack, cls: Any) -> None:
        if cls.__module__.startswith(_PLUMBING):
            return
        for name, watch in (("forward", self._forward), ("setup_context", self._setup_context)):
            if name in vars(cls) and callable(method := getattr(cls, name)):
                patch(undo, cls, name, staticmethod(self._watched(cls, method, watch)))

    def _watched(self, cls: type, method: Callable[..., Any], watch: Any) -> Callable[..., Any]:
        @wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self._gate.records():
                return method(*args, **kwargs)
            return watch(cls, method, args, kwargs)

        return watched

    def _forward(self, cls: type, forward: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        node = args[0] if args and isinstance(args[0], FunctionNode) else None
        called_directly = not torch_private.in_function_forward() or (
            node is not None and any(node is running for running in self._running)
        )
        if called_directly or torch_private.is_tracing():
            return forward(*args, **kwargs)
        cls, given = (cls, args) if node is None else (torch_private.function_class(node), args[1:])
        self._links.settle()
        if self.on_function and not cls.__module__.startswith("torch._"):
            self.on_function(cls, given)
        scopes, stack = self._scopes, self._scopes.place(sys._getframe())[0]
        inputs = self._read((*given, *kwargs.values()))
        name = self._journal.texts[cls.__name__]
        frame = scopes.enter(Frame(ScopeKind.FUNCTION.value, name, stack))
        self._add_ports(scopes.row(), Role.ARGUMENT, inputs)
        self._running.append(node)
        try:
            result = forward(*args, **kwargs)
        except BaseException as error:
            scopes.leave(frame, error)
            raise
        finally:
            self._running.pop()
        outputs = self._read(result if isinstance(result, tuple) else (result,))
        self._add_ports(frame.row, Role.RESULT, outputs)
        scopes.leave(frame)
        pairs = zip((*given, *kwargs.values()), inputs, strict=True)
        with torch_private.past_overrides():
            needing = [value for tensor, value in pairs if value != NONE and tensor.requires_grad]
        link = Link(NONE, frame, stack, needing, outputs)
        if node is None:
            self._without_node = link
        else:
            self._attach(node, link)
        return result

    def _setup_context(self, _: type, setup: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        link, self._without_node = self._without_node, None
        result = setup(*args, **kwargs)
        if link is not None and isinstance(args[0], FunctionNode):
            self._attach(args[0], link)
        return result

    @unoverridden
    def _attach(self, node: Any, link: Link) -> None:
        self._links.attach(node, link)
        for tensor in node.dirty_tensors or ():
            self._tracker.version_bumped(tensor)
        self._add_ports(link.frame.row, Role.SAVED, self._read(node.to_save or ()))

    @unoverridden
    def _read(self, items: Any) -> list[int]:
        values = []
        for item in items:
            entry = self._tracker.read(item) if isinstance(item, Tensor) else None
            if entry:
                self._tracker.note_requires_grad(entry, item)
            values.append(entry.value if entry else NONE)
        return values

    def _add_ports(self, row: int, role: Role, values: list[int]) -> None:
        for slot, value in enumerate(values):
            if value != NONE:
                self._scopes.add_port(row, role, slot, value)
