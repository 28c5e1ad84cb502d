"""How a caller changes the autograd node of one direct call. The recorder does so when it stands
in for PyTorch's own operators, which give zeros where the plain loop gives no gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..autodiff.autograd_node import NodeSpec
from ..ir.control import ControlOp
from ..per_thread import PerThread


class CallOutcome(NamedTuple):
    """What core saw of a call that has run."""

    mark: Any
    """The observer's mark for the call."""
    operator: ControlOp
    arguments: Sequence[Any]
    """The selector, or the carries and `xs`, flat."""
    captures: Sequence[Tensor]
    """The outer tensors that the bodies were seen to read."""
    skipped: Sequence[ControlOp] | None
    """The calls, nested ones too, that left a body unrun. None if a body ran unwatched."""


class Terms(Protocol):
    reason: str
    """Why the call must be handed back to autograd, or nothing."""

    def ran(self, outcome: CallOutcome) -> None: ...

    def amend(self, spec: NodeSpec) -> NodeSpec:
        """May change the node before it is made, and add inputs at the end. With terms, every
        floating result is among its outputs, whether or not it requires a gradient."""
        ...


_offered = PerThread[Terms]()
offering = _offered.set_to
"""Inside it, the terms hold for the next outermost call."""


def take_terms() -> Terms | None:
    terms, _offered.value = _offered.value, None
    return terms
