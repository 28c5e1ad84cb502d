"""What a graph is made of: variables, the nodes that assign them, and blocks of nodes.

Each variable is assigned once, so it stands for one value. A block sees only its own inputs. What a
nested block reads from outside (its *captures*) comes last among those, and last among the
arguments of its node.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..exceptions import UserSite

Function = Callable[..., Any]
Mask = tuple[bool, ...]
"""One flag for each input or output: does it need a gradient?"""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "TensorSpec":
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        for word, letter in (("float", "f"), ("int", "i"), ("complex", "c")):
            name = name.replace(word, letter)
        return f"{name}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False)
class Var:
    type: TensorSpec | str
    """A tensor's type, or the kind of a Python object, such as `int`, `frame` or `stack`."""
    name: str = ""
    primal: "Var | None" = None
    """The value of which this is a cotangent."""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorSpec)

    @property
    def differentiable(self) -> bool:
        return isinstance(self.type, TensorSpec) and (
            self.type.dtype.is_floating_point or self.type.dtype.is_complex
        )

    def cotangent(self) -> "Var":
        return Var(self.type, primal=self)


class Op:
    """What a node does."""

    name: str
    repeatable = True
    """Whether running it again gives the same result and changes nothing."""
    has_effect = False
    """Whether it must run even if nothing reads its results."""
    returns_sequence = False

    def function(self, blocks: Sequence[Function]) -> Function:
        """What to call with the node's arguments, given a function for each of its blocks."""
        raise NotImplementedError


@dataclass(eq=False)
class Node:
    op: Op
    args: Sequence[Any]
    """Variables and constants, and lists of them."""
    outputs: Sequence[Var]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    blocks: Sequence["Block"] = ()
    site: UserSite | None = None
    no_grad: bool = False
    origin: "Node | None" = None
    """The forward node that this one differentiates."""

    @property
    def inputs(self) -> list[Var]:
        found: list[Var] = []
        substitute([*self.args, *self.kwargs.values()], found.append)
        return found

    def arguments(self, lookup: Callable[[Var], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each value replaced."""
        args = substitute(self.args, lookup)
        return args, dict(zip(self.kwargs, substitute(self.kwargs.values(), lookup), strict=True))


@dataclass(eq=False)
class Block:
    name: str
    inputs: Sequence[Var]
    nodes: Sequence[Node]
    outputs: Sequence[Var | None]
    note: str = ""
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """What was derived from the block: its code, and its derivative for each mask."""

    def walk(self) -> Iterator[Node]:
        """Every node, at any depth, in the order of the text."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


def substitute(arguments: Any, lookup: Callable[[Var], Any]) -> list[Any]:
    def one(item: Any) -> Any:
        return lookup(item) if isinstance(item, Var) else item

    return [[*map(one, item)] if isinstance(item, list) else one(item) for item in arguments]


def live_nodes(nodes: Sequence[Node], outputs: Sequence[Var | None]) -> list[Node]:
    """The nodes that the outputs depend on, and those with an effect."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or _has_effect(node):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def _has_effect(node: Node) -> bool:
    inner = (each for block in node.blocks for each in block.nodes)
    return node.op.has_effect or any(map(_has_effect, inner))


def free_values(block: Block) -> list[Var]:
    """What the block reads and does not define, in the order of first use."""
    defined = {None, *block.inputs, *(value for node in block.nodes for value in node.outputs)}
    read = [*(value for node in block.nodes for value in node.inputs), *block.outputs]
    return [value for value in dict.fromkeys(read) if value and value not in defined]
