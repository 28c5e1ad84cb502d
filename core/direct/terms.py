"""How a caller gives one call other terms than the plain loop's, as PyTorch's stand-ins do."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..autodiff.autograd_node import NodeSpec
from ..ir.control import ControlOp


class CallOutcome(NamedTuple):
    """What core saw of a call that has run."""

    mark: Any
    """The observer's, for the call."""
    operator: ControlOp
    arguments: Sequence[Any]
    """The selector, or the carries and `xs`, flat."""
    captures: Sequence[Tensor]
    """The outer tensors that the bodies were seen to read."""
    skipped: Sequence[ControlOp] | None
    """The calls, nested ones too, that left a body unrun. None if a body ran unwatched."""


class Terms(Protocol):
    reason: str
    """Why autograd must keep the call, if it must."""

    def ran(self, outcome: CallOutcome) -> None: ...

    def amend(self, spec: NodeSpec) -> NodeSpec:
        """The node that takes over the results, if there is to be one. Every floating result is
        among its outputs. Inputs may be added at the end."""
        ...


_thread = threading.local()


@contextmanager
def offering(terms: Terms) -> Iterator[None]:
    """The terms hold for the next outermost call."""
    _thread.terms = terms
    try:
        yield
    finally:
        _thread.terms = None


def take_terms() -> Terms | None:
    terms, _thread.terms = getattr(_thread, "terms", None), None
    return terms
