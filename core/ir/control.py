"""What the control-flow operators have in common.

A node's arguments are `[selector][carries][xs][captures]`, and its blocks take
`[carries][a slice of each xs][captures]`. An operator leaves out the groups that it has no use for.
Each operator's module holds the function that users call, then the class that runs and
differentiates its node.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from ..observer import Observer
from .builder import Builder
from .nodes import Block, Node, Op, Value

Function = Callable[..., Any]


class Groups(NamedTuple):
    carries: Sequence[Any]
    xs: Sequence[Any]
    captures: Sequence[Any]


class Reversal(Protocol):
    """What an operator's backward is written from. It lists only what needs a gradient."""

    node: Node
    selector: Any
    arguments: Groups
    """The node's arguments."""
    inputs: Groups
    """The same, as its blocks see them."""
    d_carries: list[Value | None]
    d_ys: list[Value]
    """The cotangents of the outputs that are not carries."""
    tapes: list[Value]
    """The residuals, as a frame or a stack of frames; then, for second derivatives, their vjps."""

    def per_iteration(self) -> tuple[list[Value], list[Value], list[Value]]:
        """New values for what one iteration takes of `d_carries`, `d_ys` and `tapes`."""
        ...

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Value],
        cotangents: Sequence[Value],
        sums: Sequence[Value] = (),
        branch: int = 0,
    ) -> Groups:
        """Writes one block's backward. The gradients of captures are added to `sums`, if given."""
        ...


@dataclass(frozen=True, kw_only=True)
class Operator(Op):
    carries: int = 0
    xs: int = 0

    selectors = 0
    """1 if the first argument picks a block."""
    tests = 0
    """1 if the first block only decides whether to go on."""
    is_loop = True
    is_call = True
    """False for a part of another operator, which the observer knows as an iteration."""
    repeatable = False
    returns_sequence = True

    def run(self, blocks: Sequence[Function], *args: Any) -> Sequence[Any]:
        raise NotImplementedError

    def backward(self, builder: Builder, call: Reversal) -> list[Value]:
        """Writes the backward, and returns the gradients of `call.arguments`, in order."""
        raise NotImplementedError

    def saving(self, builder: Builder, node: Node, bodies: Sequence[Block]) -> Value:
        """Writes the forward for `f`, from bodies whose last output is a frame of residuals."""
        tape = Value("stack", "stack") if self.is_loop else Value("frame", "frame")
        builder.nodes.append(replace(node, blocks=bodies, outputs=[*node.outputs, tape]))
        return tape

    def tape_of(self, frames: list[Any]) -> Any:
        """What `saving` would give for these frames, which are in the order in which they ran."""
        return frames if self.is_loop else frames[0]

    def scope(
        self, observer: Observer, index: int, names: Sequence[str], inputs: Sequence[Any]
    ) -> AbstractContextManager[int] | None:
        """Tells the observer that iteration or branch `index` begins."""
        return observer.iteration(index, names[: self.carries], inputs[: self.carries])

    def settings(self) -> dict[str, Any]:
        """What the text shows besides the arguments."""
        return {}

    def function(self, blocks: Sequence[Function]) -> Function:
        return partial(self.run, blocks)

    def split(self, items: Sequence[Any]) -> Groups:
        end = self.carries + self.xs
        return Groups(items[: self.carries], items[self.carries : end], items[end:])
