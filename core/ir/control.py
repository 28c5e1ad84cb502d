"""The nodes of control flow, which hold blocks. Each module of `operators/` adds one kind.

Such a node's arguments are `[selector][carries][xs][captures]`, and its blocks take
`[carries][a slice of each xs][captures]`. An operator leaves out the groups that it has no use for.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from ..observer import Observer
from .builder import Builder, cotangents_of
from .nodes import Block, Function, Mask, Node, Op, Var

Cotangents = dict[Var, Var | None]
"""The cotangent of each value that the reverse walk has reached."""
Entering = AbstractContextManager[int] | None


class Groups(NamedTuple):
    carries: Sequence[Any]
    xs: Sequence[Any]
    captures: Sequence[Any]

    def flat(self) -> list[Any]:
        return [*self.carries, *self.xs, *self.captures]


@dataclass(frozen=True, kw_only=True)
class ControlOp(Op):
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
        """The plain Python that the operator stands for."""
        raise NotImplementedError

    def backward(self, builder: Builder, call: "Reversal") -> list[Var]:
        """Writes the backward, and returns the gradients of `call.arguments`, in order."""
        raise NotImplementedError

    def saving(self, builder: Builder, node: Node, bodies: Sequence[Block]) -> Var:
        """Writes the forward from bodies whose last output is a frame. Returns where those go."""
        frames = Var("stack", "stack") if self.is_loop else Var("frame", "frame")
        builder.nodes.append(replace(node, blocks=bodies, outputs=[*node.outputs, frames]))
        return frames

    def residuals_of(self, frames: list[Any]) -> Any:
        """What `saving` would give for these frames, which are in the order in which they ran."""
        return frames if self.is_loop else frames[0]

    def scope(self, observer: Observer, index: int, names: Sequence[str], inputs: Any) -> Entering:
        """Tells the observer that iteration or branch `index` begins."""
        if self.is_loop:
            return observer.iteration(index, names[: self.carries], inputs[: self.carries])
        return observer.branch(index, names) if self.selectors else None

    def settings(self) -> dict[str, Any]:
        """What the text shows besides the arguments."""
        return {}

    def function(self, blocks: Sequence[Function]) -> Function:
        return partial(self.run, blocks)

    def split(self, items: Sequence[Any]) -> Groups:
        end = self.carries + self.xs
        return Groups(items[: self.carries], items[self.carries : end], items[end:])


class Reversal:
    """A control-flow node, as its `backward` sees it. It lists only what needs a gradient."""

    residuals: list[Var]
    """A frame or a stack of frames; then, for second derivatives, its cotangent."""

    def __init__(self, node: Node, mask: Mask, cotangents: Cotangents) -> None:
        assert isinstance(node.op, ControlOp)
        self.node = node
        self.operator = operator = node.op
        self.forward = [node]
        """What takes the node's place in a forward that saves residuals."""
        self.selector: Any = node.args[0] if operator.selectors else None
        groups = operator.split(range(len(mask))), operator.split(mask)
        self.needed = Groups(*map(list, map(compress, *groups)))
        """The positions, among a block's inputs, of those that need a gradient."""
        self.arguments = self.pick(node.args[operator.selectors :])
        self.inputs = self.pick(node.blocks[-1].inputs)
        """The arguments, as the blocks see them."""
        found = [cotangents.get(value) for value in node.outputs]
        self.d_carries = [found[position] for position in self.needed.carries]
        ys = {p: d for p, d in enumerate(found) if d and p >= operator.carries}
        self.d_ys = list(ys.values())
        """The cotangents of the outputs that are not carries."""
        self.given = [*self.needed.carries, *ys]
        """The positions of the outputs whose cotangents `pull_back` takes."""

    def pick(self, items: Sequence[Var | None]) -> Groups:
        return Groups(*([items[position] for position in group] for group in self.needed))

    def per_iteration(self) -> tuple[list[Var], list[Var], list[Var]]:
        """New values for what one iteration takes of `d_carries`, `d_ys` and `residuals`."""
        outputs, count = self.node.blocks[-1].outputs, len(self.d_carries)
        given = cotangents_of([outputs[position] or Var("None") for position in self.given])
        frame = Var("frame", "frame")
        return given[:count], given[count:], [frame, frame.cotangent()][: len(self.residuals)]

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Var],
        cotangents: Sequence[Var],
        sums: Sequence[Var] = (),
        branch: int = 0,
    ) -> Groups:
        """Writes one block's backward. The gradients of captures are added to `sums`, if given."""
        raise NotImplementedError
