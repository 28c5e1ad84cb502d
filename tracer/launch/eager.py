"""Makes `torch.compile` run eagerly: a fused kernel has no operators to step through."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

import torch

from ..patches import Patch
from . import dynamo_private
from .dynamo_private import Callback

NOTICE = (
    "torch.compile ran eagerly, so that every operator is recorded; "
    "rounding and random draws may differ"
)


@contextmanager
def compile_runs_eagerly(
    notice: Callable[[str], None], compiled_before: bool, on_call: Callable[..., None] | None
) -> Iterator[None]:
    """Importing Dynamo takes over a second, so the stance is set only when it is needed.

    `compiled_before` says that code which ran earlier may have compiled something.
    `on_call` is given each call of a compiled function, before it runs.
    """
    original = torch.compile
    traced: WeakSet[Callback] = WeakSet()
    with ExitStack() as undo:
        eager, recording = False, True

        def choose(own: Callback) -> Callback | None:
            # An operator that is not compiled loses the gradients of its closures.
            if dynamo_private.is_in_an_operator() or not dynamo_private.is_from_compile(own):
                return own
            if on_call and (call := dynamo_private.outermost_call()):
                on_call(*call)
            # With a callback, Dynamo would run any kernel that it has compiled before.
            if compiled_before or own in traced or not dynamo_private.wants_full_graph(own):
                return None
            # `fullgraph` promises an error for a graph break, so the first call is traced.
            traced.add(own)
            return dynamo_private.tracing_only(own, on_refusal=partial(traced.discard, own))

        def force_eager() -> None:
            nonlocal eager
            eager = True
            undo.enter_context(torch.compiler.set_stance("force_eager"))  # pyright: ignore[reportArgumentType]
            dynamo_private.choose_callbacks(undo, choose)

        @wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if recording and not dynamo_private.is_in_an_operator():
                notice(NOTICE)
                if not eager:
                    force_eager()
            return original(*args, **kwargs)

        if compiled_before and "torch._dynamo" in sys.modules:
            force_eager()
        Patch.COMPILE.set(undo, compile_)
        try:
            yield
        finally:
            recording = False
