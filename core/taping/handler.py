"""Who handles the operators that this thread calls: a trace, an outer direct call, or nobody."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..ir.control import ControlOp
from ..ir.nodes import Function
from ..per_thread import PerThread


class Body(NamedTuple):
    """One of the user's functions, wrapped to take and return flat lists."""

    call: Function
    source: Function
    """The function as the user gave it."""
    name: str
    """Of its block."""
    parameters: Callable[[], list[str]] = list
    """The names of what `call` takes."""
    operands: Sequence[Any] = ()
    """What `call` passes to `source` besides. In a graph these are captures."""
    operands_from: int = 0
    """Where those begin among the arguments of `source`."""


class Handler(Protocol):
    def apply(self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        """Runs one call, and returns its flat results."""
        ...


class Batching:
    """The handler while `associative_scan` tries `vmap`, under which no operator can run."""

    def apply(self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        raise RuntimeError(f"{operator.name} cannot be batched")


_handler = PerThread[Handler]()
current, handling = _handler.get, _handler.set_to


def is_batching() -> bool:
    """Whether the innermost `vmap` is core's own, and not the user's."""
    return isinstance(current(), Batching)
