"""The tracer's one door to PyTorch's private API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType
from typing import Any

import torch

# Standing in for the control-flow operators


def control_flow_operators() -> list[FunctionType]:
    """The public functions. torch 2.13 has no `switch`."""
    names = ("cond", "switch", "while_loop", "scan", "map", "associative_scan")
    found = (getattr(torch._higher_order_ops, name, None) for name in names)
    return [operator for operator in found if isinstance(operator, FunctionType)]


def is_tracing() -> bool:
    """Whether `make_fx`, `torch.export` or a fake mode is turning the script into a graph."""
    keys = torch._C._TorchDispatchModeKey
    return (
        torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or any(torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))
    )


def is_transforming() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


@contextmanager
def dispatch_modes_removed() -> Iterator[list[Any]]:
    """Takes all modes off the stack but PyTorch's tracing ones, and gives them outermost first."""
    stack = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    modes = [mode for mode in stack if not mode.is_infra_mode()]
    for _ in modes:
        torch.utils._python_dispatch._pop_mode()
    try:
        yield modes
    finally:
        for mode in modes:
            torch.utils._python_dispatch._push_mode(mode)


@contextmanager
def dispatch_modes_added(modes: list[Any]) -> Iterator[None]:
    for mode in modes:
        torch.utils._python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch.utils._python_dispatch._pop_mode()


@contextmanager
def operator_compilation_wrapped(wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """An operator compiles and runs inside a context that gives it Dynamo's backend. `wrapper`
    takes that context and returns the one to use."""
    utils: Any = torch._higher_order_ops.utils
    original = utils.setup_compilation_env
    utils.setup_compilation_env = lambda: wrapper(original())
    try:
        yield
    finally:
        utils.setup_compilation_env = original


@contextmanager
def as_eager_backend(backend: Any) -> Iterator[None]:
    """Under `vmap`, Dynamo refuses every backend but the one of this name."""
    registry = import_module("torch._dynamo.backends.registry")
    original = registry.lookup_backend("eager")
    registry._COMPILER_FNS["eager"] = backend
    try:
        yield
    finally:
        registry._COMPILER_FNS["eager"] = original


@contextmanager
def our_module_hooks_removed() -> Iterator[None]:
    """Dynamo would trace the recorder's global module hooks as part of the user's modules."""
    module = torch.nn.modules.module
    tables = (module._global_forward_pre_hooks, module._global_forward_hooks)
    before = [dict(table) for table in tables]
    for table, hooks in zip(tables, before, strict=True):
        for key, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith("gradwalk."):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.clear()
            table.update(hooks)
