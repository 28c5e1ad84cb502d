"""Makes `torch.compile` run eagerly: a fused kernel has no operators to step through."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from ..standin import own_operator

NOTICE = "torch.compile ran eagerly, so that every operator is recorded; rounding may differ"


@contextmanager
def compile_runs_eagerly(notice: Callable[[str], None], compiled_before: bool) -> Iterator[None]:
    """Importing Dynamo takes over a second, so the stance is set only when it is needed.

    `compiled_before` says that code which ran earlier may have compiled something.
    """
    original = torch.compile
    with ExitStack() as undo:
        eager, recording = False, True

        def force_eager() -> None:
            nonlocal eager
            eager = True
            undo.enter_context(torch.compiler.set_stance("force_eager"))  # pyright: ignore[reportArgumentType]

        @wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if recording and not own_operator.running():
                notice(NOTICE)
                if not eager:
                    force_eager()
            return original(*args, **kwargs)

        if compiled_before and "torch._dynamo" in sys.modules:
            force_eager()
        torch.compile = compile_
        try:
            yield
        finally:
            torch.compile, recording = original, False
