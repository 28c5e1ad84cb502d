"""Who handles the operators that this thread calls: a trace, an outer direct call, or nobody."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from .operators.base import Body, Operator


class Handler(Protocol):
    def apply(self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        """Runs one call, and returns its flat results."""
        ...


class Batching:
    """The handler while `associative_scan` tries `vmap`, under which no operator can run."""

    def apply(self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        raise RuntimeError(f"{operator.name} cannot be batched")


_thread = threading.local()


def current() -> Handler | None:
    return getattr(_thread, "handler", None)


def is_batching() -> bool:
    """Whether the innermost `vmap` is core's own, and not the user's."""
    return isinstance(current(), Batching)


@contextmanager
def handling(handler: Handler | None) -> Iterator[None]:
    previous, _thread.handler = current(), handler
    try:
        yield
    finally:
        _thread.handler = previous
