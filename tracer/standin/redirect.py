"""Hands a script's calls of PyTorch's control-flow operators to core.

The operators are imported under many names, maybe before recording began, so the names are left
alone and each function's code is swapped for a trampoline.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any, Protocol

from ...core.taping.handler import is_batching
from ...core.torch_private import is_transforming
from .. import torch_private
from ..patches import override
from ..recorder.recorder import Recorder
from . import hop_private, own_operator
from .dry_run import DryRunner
from .filling import Zeros
from .manners import Manners

NOTICE = (
    "PyTorch's control-flow operators ran through gradwalk, with the plain Python loop's "
    "gradients; verification compares these with PyTorch's own"
)

# It runs with the globals of PyTorch's module. Dynamo must find PyTorch's own code behind it.
_TRAMPOLINE = """
def {name}(*args, **kwargs):
    if torch.compiler.is_dynamo_compiling():
        return _gradwalk_original(*args, **kwargs)
    return _gradwalk_stand_in(_gradwalk_original, args, kwargs)
"""


class CallChecker(Protocol):
    def operator_called(
        self, ours: Callable[..., Any], theirs: FunctionType, args: Any, kwargs: Any
    ) -> Any:
        """Makes the call: `ours(args, kwargs, fills_zeros=True)`."""

    def skip(self, name: str, reason: str) -> None: ...


def stand_in(undo: ExitStack, recorder: Recorder, checker: CallChecker | None) -> None:
    """Makes `cond`, `switch`, `while_loop`, `scan`, `map` and `associative_scan` core's."""
    handler = _StandIn(recorder, checker)
    hop_private.refresh_dynamo_caches()
    undo.callback(hop_private.refresh_dynamo_caches)
    for operator in hop_private.control_flow_operators():
        namespace = operator.__globals__
        if "_gradwalk_original" not in namespace:  # A forked worker inherits the trampolines.
            original = FunctionType(operator.__code__, namespace)
            _copy_code(operator, original)
            override(undo, namespace, "_gradwalk_original", original)
            override(undo, operator, "__wrapped__", original)
            undo.callback(_copy_code, original, operator)
            _copy_code(_trampoline(original), operator)
        override(undo, namespace, "_gradwalk_stand_in", handler)


def _trampoline(original: FunctionType) -> FunctionType:
    name, defined = original.__name__, {}
    exec(compile(_TRAMPOLINE.format(name=name), f"<gradwalk {name}>", "exec"), defined)
    return defined[name]


def _copy_code(source: FunctionType, target: FunctionType) -> None:
    target.__code__ = source.__code__
    target.__defaults__ = source.__defaults__
    target.__kwdefaults__ = source.__kwdefaults__


class _StandIn(threading.local):
    def __init__(self, recorder: Recorder, checker: CallChecker | None) -> None:
        self._recorder = recorder
        self._checker = checker
        self._in_core = False
        self._runner = DryRunner()

    def __call__(
        self, original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if own_operator.running():
            return original(*args, **kwargs)
        # Core itself runs bodies on fake tensors, to learn the shapes of a loop with no trips.
        if not self._in_core and torch_private.is_tracing():
            with self._recorder.hidden(), own_operator.as_without_gradwalk():
                return original(*args, **kwargs)
        checker = self._checker if self._recorder.active else None
        # The `vmap` of core's associative_scan does not count: core falls back on a loop there.
        if is_transforming() and not is_batching():
            if checker:
                checker.skip(original.__name__, "under torch.func, PyTorch's own operator runs")
            with own_operator.as_without_gradwalk(recorded=True):
                return original(*args, **kwargs)
        self._recorder.notice(NOTICE)
        if checker:
            ours = partial(self._through_core, original)
            return checker.operator_called(ours, original, args, kwargs)
        return self._through_core(original, args, kwargs)

    def _through_core(
        self, original: FunctionType, args: Any, kwargs: Any, fills_zeros: bool = True
    ) -> Any:
        outer, self._in_core = self._in_core, True
        try:
            zeros = Zeros(self._recorder.notice)
            return Manners(original, self._runner, zeros, fills_zeros).call(args, kwargs)
        finally:
            self._in_core = outer
