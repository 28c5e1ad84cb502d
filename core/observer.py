"""What core tells a recorder, beyond the ATen calls that a dispatch mode sees anyway.

With no observer installed, `current()` is None and core takes its fast paths. A *mark* is an
integer by which the observer knows one of its steps or scopes; core only hands marks back.

    with observer.call("scan") as call:                      # forward
        with observer.iteration(0, names, carries) as iteration:
            y = aten.sqrt(x); step = observer.mark()
        observer.report(call, CallReport(...))

    observer.rewind_to(iteration)                            # backward
    with observer.node(step, [dy]) as gradients:
        gradients.append(dy / (2 * y))
    observer.carry_gradients(iteration, [dx])
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor
from torch.autograd.graph import Node

from .per_thread import PerThread

Residuals = Literal["save", "recompute"]
ZeroReason = Literal["branch", "no_trips", "no_gradient", "in_case"]
"""Why a zero is filled in: the values of a recording's `Zero`."""


@dataclass(frozen=True)
class CallReport:
    """How one call of a control-flow operator is differentiated."""

    differentiated_by: Literal["core", "autograd"]
    reason: str = ""
    """Why the call was handed back to autograd."""
    node: Node | None = None
    """The autograd node that runs `df`. Of nested calls, only the outermost has one."""
    inputs: Sequence[Tensor] = ()
    """The tensors to which `node` hands gradients, in the order of its `next_functions`."""
    residual_bytes: int = 0
    graphs: Callable[[], dict[str, str]] | None = None
    """The text of the "forward", "joint", "f" and "backward" graphs. Calls with the same graphs
    give an equal callable, which holds no tensor, so the text is made and stored once."""


class Observer(Protocol):
    residuals: Residuals
    """The policy for operators that are called directly."""

    def hidden(self) -> AbstractContextManager[None]:
        """Operators run inside are core's own business, such as taping a formula on fakes."""
        ...

    def mark(self) -> int:
        """The step of the ATen call that returned last."""
        ...

    def call(self, kind: str) -> AbstractContextManager[int]:
        """One call of an operator. Slicing, stacking and a loop's test run in no iteration."""
        ...

    def iteration(
        self, index: int, names: Sequence[str], carries: Sequence[object]
    ) -> AbstractContextManager[int]:
        """One iteration, with the flattened carries that enter it, named after the parameters of
        the body: `h`, `state[0]`, `state['c']`."""
        ...

    def level(self, length: int, taken: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        """The iteration that is about to end is a level of an `associative_scan` over `length`
        elements."""
        ...

    def branch(self, taken: bool | int, names: Sequence[str]) -> AbstractContextManager[int]:
        """The branch that runs, with the function names of all the branches in argument order."""
        ...

    def report(self, call: int, report: CallReport) -> None:
        """Made once for each call, nested ones too, before the outermost `call` is left."""
        ...

    def rewind_to(self, scope: int) -> None:
        """What runs next is the backward of this call, iteration or branch. Operators outside a
        `node` slice, stack or accumulate gradients, or recompute residuals."""
        ...

    def node(
        self, step: int, cotangents: Sequence[Tensor | None]
    ) -> AbstractContextManager[list[Tensor | None]]:
        """The backward of one forward step, given a cotangent for each of its tensor outputs.

        The caller fills the list with a gradient for each tensor among the step's arguments,
        flattened in order. A node that is skipped is not announced.
        """
        ...

    def carry_gradients(self, iteration: int, gradients: Sequence[Tensor | None]) -> None:
        """What this iteration's backward hands to each carry; None where it needs no gradient."""
        ...

    def adopt(self, call: int, node: Node, inputs: Sequence[Tensor]) -> None:
        """One more autograd node belongs to the backward of a call that has ended."""
        ...

    def filled(self, call: int, zeros: Tensor, reason: ZeroReason) -> None:
        """The call's backward hands on zeros, made out of sight, in place of no gradient."""
        ...


_installed = PerThread[Observer]()
# A backward may run on another thread, so it keeps the observer of its forward.
current, observing = _installed.get, _installed.set_to


@contextmanager
def unobserved() -> Iterator[None]:
    """What runs inside is core's own business."""
    observer = current()
    with observer.hidden() if observer else nullcontext(), observing(None):
        yield
