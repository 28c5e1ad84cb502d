"""Hands a script's calls of PyTorch's control-flow operators to core.

The operators are imported under many names, maybe before recording began, so the names are left
alone and each function's code is swapped for a trampoline.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any

from ...core.taping.handler import is_batching
from .. import torch_private
from . import hop_private, own_operator
from .dry_run import DryRunner
from .manners import call_as_pytorch

if TYPE_CHECKING:
    from ..recorder import Recorder
    from ..verify import Verifier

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

Handler = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def stand_in(recorder: "Recorder", verifier: "Verifier | None") -> Iterator[None]:
    """Inside, `cond`, `switch`, `while_loop`, `scan`, `map` and `associative_scan` are core's."""
    handler = _StandIn(recorder, verifier)
    hop_private.refresh_dynamo_caches()
    with ExitStack() as stack:
        stack.callback(hop_private.refresh_dynamo_caches)
        for operator in hop_private.control_flow_operators():
            stack.enter_context(_redirected(operator, handler))
        if verifier:
            stack.callback(verifier.close)
        yield


@contextmanager
def _redirected(operator: FunctionType, handler: Handler) -> Iterator[None]:
    namespace = operator.__globals__
    with ExitStack() as undo:
        if outer := namespace.get("_gradwalk_stand_in"):
            undo.callback(namespace.update, _gradwalk_stand_in=outer)
        else:
            original = FunctionType(operator.__code__, namespace)
            _copy_code(operator, original)
            namespace["_gradwalk_original"] = vars(operator)["__wrapped__"] = original
            undo.callback(namespace.pop, "_gradwalk_original")
            undo.callback(namespace.pop, "_gradwalk_stand_in")
            undo.callback(vars(operator).pop, "__wrapped__")
            undo.callback(_copy_code, original, operator)
            _copy_code(_trampoline(original), operator)
        namespace["_gradwalk_stand_in"] = handler
        yield


def _trampoline(original: FunctionType) -> FunctionType:
    name, defined = original.__name__, {}
    exec(compile(_TRAMPOLINE.format(name=name), f"<gradwalk {name}>", "exec"), defined)
    return defined[name]


def _copy_code(source: FunctionType, target: FunctionType) -> None:
    target.__code__ = source.__code__
    target.__defaults__ = source.__defaults__
    target.__kwdefaults__ = source.__kwdefaults__


class _StandIn(threading.local):
    def __init__(self, recorder: "Recorder", verifier: "Verifier | None") -> None:
        self._recorder = recorder
        self._verifier = verifier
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
        # Where core batches a level itself, it redoes a nested call pair by pair.
        if torch_private.is_transforming() and not is_batching():
            with own_operator.as_without_gradwalk(recorded=True):
                return original(*args, **kwargs)
        self._recorder.notice(NOTICE)

        def ours(*args: Any, **kwargs: Any) -> Any:
            outer, self._in_core = self._in_core, True
            try:
                return call_as_pytorch(original, self._runner, *args, **kwargs)
            finally:
                self._in_core = outer

        if self._verifier and self._recorder.active:
            return self._verifier.operator_called(ours, original, args, kwargs)
        return ours(*args, **kwargs)
