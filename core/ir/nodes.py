"""Graphs: typed values, the nodes that make them, and blocks of nodes.

Each value is made once. A block sees only its own inputs, so what a nested block reads from
outside (its *captures*) comes last among its inputs, and last among the arguments of its node.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Site

Mask = tuple[bool, ...]
"""One flag for each input or output: does it need a gradient?"""


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "TensorType":
        return TensorType(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        for word, letter in (("float", "f"), ("int", "i"), ("complex", "c")):
            name = name.replace(word, letter)
        return f"{name}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False)
class Value:
    type: TensorType | str
    """A tensor's type, or the kind of a Python object, such as `int`, `frame` or `stack`."""
    name: str = ""
    primal: "Value | None" = None
    """The value of which this is a cotangent."""

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.type, TensorType)

    @property
    def differentiable(self) -> bool:
        return isinstance(self.type, TensorType) and (
            self.type.dtype.is_floating_point or self.type.dtype.is_complex
        )

    def cotangent(self) -> "Value":
        return Value(self.type, primal=self)


class Op:
    """What a node does."""

    name: str
    repeatable = True
    """Whether running it again gives the same result and changes nothing."""
    has_effect = False
    """Whether it must run even if nothing reads its results."""
    returns_sequence = False

    def function(self, blocks: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """What to call with the node's arguments, given a function for each of its blocks."""
        raise NotImplementedError


@dataclass(eq=False)
class Node:
    op: Op
    args: Sequence[Any]
    """Values and constants, and lists of them."""
    outputs: Sequence[Value]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    blocks: Sequence["Block"] = ()
    site: Site | None = None
    no_grad: bool = False
    origin: "Node | None" = None
    """The forward node that this one differentiates."""

    @property
    def inputs(self) -> list[Value]:
        found: list[Value] = []
        substitute([*self.args, *self.kwargs.values()], found.append)
        return found

    def arguments(self, lookup: Callable[[Value], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each value replaced."""
        args = substitute(self.args, lookup)
        return args, dict(zip(self.kwargs, substitute(self.kwargs.values(), lookup), strict=True))

    def reading(self, lookup: Callable[[Value], Any]) -> "Node":
        args, kwargs = self.arguments(lookup)
        return replace(self, args=args, kwargs=kwargs)


@dataclass(eq=False)
class Block:
    name: str
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value | None]
    note: str = ""
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """What was derived from the block: its code, and its derivative for each mask."""

    def walk(self) -> Iterator[Node]:
        """Every node, at any depth, in the order of the text."""
        pending = list(reversed(self.nodes))
        while pending:
            node = pending.pop()
            yield node
            pending += [inner for block in node.blocks[::-1] for inner in block.nodes[::-1]]


def substitute(arguments: Any, lookup: Callable[[Value], Any]) -> list[Any]:
    def one(item: Any) -> Any:
        return lookup(item) if isinstance(item, Value) else item

    return [[*map(one, item)] if isinstance(item, list) else one(item) for item in arguments]


def live_nodes(nodes: Sequence[Node], outputs: Sequence[Value | None]) -> list[Node]:
    """Dead-code elimination."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or _has_effect(node):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def _has_effect(node: Node) -> bool:
    inner = (inner for block in node.blocks for inner in block.walk())
    return node.op.has_effect or any(each.op.has_effect for each in inner)


def free_values(block: Block) -> list[Value]:
    """What the block reads and does not define, in the order of first use."""
    defined = {None, *block.inputs, *(value for node in block.nodes for value in node.outputs)}
    read = [*(value for node in block.nodes for value in node.inputs), *block.outputs]
    return [value for value in dict.fromkeys(read) if value and value not in defined]
