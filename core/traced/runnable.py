"""`Graph`: a block that can be called like the function that it came from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .. import observer, torch_private
from ..autodiff.autograd_node import NodeSpec, take_over, without_collections
from ..autodiff.derivative import Derivative, Policy, derivative
from ..exceptions import CaptureError, OperatorError
from ..ir import serialise
from ..ir.codegen import compiled
from ..ir.nodes import Block
from ..ir.ops import Aten, PackedFrame, Pullback
from ..ir.printing import to_text
from ..observer import Residuals
from ..taping.pytrees import PLAIN, Tree, requires_grad


@dataclass(eq=False, repr=False)
class Graph:
    """Its inputs are the tensors among the arguments, flattened, and then its captures."""

    block: Block
    captures: Sequence[Tensor] = ()
    """The parameters, buffers and other tensors that the function closed over. Not copies."""
    arguments: "Pattern | None" = None
    """Without one, the graph takes its inputs as they are."""
    results: "Pattern | None" = None
    """Without one, it returns a tuple."""
    forward: Block | None = None
    """The block that this one was derived from."""
    residuals: Residuals = field(default="save", kw_only=True)

    def __call__(self, *args: Any) -> Any:
        inputs = self.inputs(*args)
        with torch_private.without_autocast():
            outputs = self._run(inputs)
        return self.results.build(outputs) if self.results else tuple(outputs)

    def inputs(self, *args: Any) -> list[Any]:
        """What the block is given, for these arguments."""
        taken = self.arguments.tensors(args) if self.arguments else args
        if len(taken) != (expected := len(self.block.inputs) - len(self.captures)):
            raise OperatorError(self.block.name, f"takes {expected} arguments, not {len(taken)}")
        return [*taken, *self.captures]

    def operators(self) -> list[str]:
        """The name of each ATen operator in the text, at any depth."""
        return [*_aten_names(self.block)]

    def to_data(self) -> dict[str, Any]:
        """The block of a traced graph as plain data. The captures' elements are not in it."""
        return serialise.to_data(self.block)

    @staticmethod
    def from_data(data: dict[str, Any]) -> "Graph":
        """A graph that takes all its inputs flat, the captures too, and returns a tuple."""
        return Graph(serialise.from_data(data))

    def __str__(self) -> str:
        return to_text(self.block, self.forward)

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        """For notebooks. The import waits until one asks, so core runs without `viz`."""
        return import_module("gradwalk.viz.pictures.output.notebook").graph_svg(self)

    def _run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        mask = tuple(map(requires_grad, inputs))
        # A recorder can follow eager autograd's own nodes, so it is shown those.
        eager = (
            self.forward or observer.current() or torch_private.why_autograd_must_differentiate()
        )
        found = None
        if any(mask) and torch.is_grad_enabled() and not eager:
            with suppress(CaptureError):  # autograd may have a formula that cannot be taped
                found = derivative(self.block, mask, Policy(self.residuals))
        return _run_with_df(self.block, found, inputs) if found else compiled(self.block)(*inputs)


class Pattern:
    """A pytree whose tensors are a graph's inputs or outputs. Its other leaves are fixed."""

    def __init__(self, tree: Any, label: str) -> None:
        self._tree = Tree(tree, label)
        leaves, self._tree.leaves = self._tree.leaves, []
        self._fixed = {p: leaf for p, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        self._count = len(leaves)

    def tensors(self, tree: Any) -> list[Tensor]:
        leaves = self._tree.match(tree, "graph", "this call's args")
        for position, leaf in enumerate(leaves):
            traced = self._fixed.get(position)
            if position in self._fixed and not _is_same(leaf, traced):
                problem = f"is {leaf!r}, but the graph holds the {traced!r} that it was traced with"
            elif position not in self._fixed and not isinstance(leaf, Tensor):
                problem = f"is {leaf!r}, but the graph was traced with a tensor"
            else:
                continue
            raise OperatorError("graph", f"args{self._tree.paths[position]} {problem}")
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def build(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        fixed = self._fixed
        return self._tree.build(
            [fixed[p] if p in fixed else next(rest) for p in range(self._count)]
        )


def _aten_names(block: Block) -> Iterator[str]:
    for node in block.nodes:
        if isinstance(node.op, Aten):
            yield node.op.name
        for inner in node.blocks[:1] if isinstance(node.op, Pullback) else node.blocks:
            yield from _aten_names(inner)


def _is_same(leaf: Any, traced: Any) -> bool:
    same_type = type(leaf) is type(traced)
    return leaf is traced or (same_type and isinstance(leaf, PLAIN) and leaf == traced)


class _SavedIndex(int):
    """Where a tensor lies among the saved ones."""

    __slots__ = ()


class _SavedTensors:
    """The tensors in a graph's residuals, each once."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.active: list[int] = []
        self._places: dict[int, _SavedIndex] = {}

    def add(self, items: Iterable[Any], active: Iterable[bool]) -> list[Any]:
        """The items, with a place for each tensor."""
        layout = []
        for item, needed in zip(items, active, strict=False):
            if isinstance(item, PackedFrame):
                item = self.add(item, item.active)
            elif isinstance(item, list):
                item = [self.add(frame, frame.active) for frame in item]
            elif isinstance(item, Tensor):
                place = self._places.get(id(item))
                if place is None:
                    place = self._places[id(item)] = _SavedIndex(len(self.tensors))
                    self.tensors.append(item)
                    if needed:
                        self.active.append(place)
                item = place
            layout.append(item)
        return layout


def map_residuals(items: Any, kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """Changes the items of one kind, also inside frames and stacks."""

    def inside(item: Any) -> Any:
        return map_residuals(item, kind, change) if isinstance(item, (list, tuple)) else item

    return [change(item) if isinstance(item, kind) else inside(item) for item in items]


@without_collections()
def _run_with_df(block: Block, found: Derivative, inputs: Sequence[Any]) -> list[Any]:
    if found not in block.cache:
        outputs = [*block.outputs, *found.saved]
        block.cache[found] = replace(block, nodes=found.forward, outputs=outputs)
    with torch.no_grad(), torch_private.beneath_autograd():
        results = compiled(block.cache[found])(*inputs)
    results, residuals = results[: len(block.outputs)], results[len(block.outputs) :]
    saved = _SavedTensors()
    layout = saved.add(residuals, found.are_seeded(found.saved))
    taken = {id(results[position]): position for position in reversed(found.given)}
    for item in inputs:
        taken.pop(id(item), None)
    given = list(taken.values())
    receivers = found.receivers

    def backward(cotangents: Sequence[Any], d_saved: dict[int, Tensor], saved: Any) -> list[Any]:
        by_output = dict(zip(given, cotangents, strict=True))
        seeds = [None] * len(found.seeded)
        if d_saved:
            seeded = [layout[position] for position in found.seeded]
            seeds = map_residuals(seeded, _SavedIndex, lambda place: d_saved.pop(place, None))
        residuals = map_residuals(layout, _SavedIndex, saved.__getitem__)
        gradients = compiled(found.backward)(*map(by_output.get, found.given), *seeds, *residuals)
        return [gradients[position] for position in receivers]

    spec = NodeSpec(
        [inputs[position] for position in receivers],
        [results[position] for position in given],
        saved.tensors,
        saved.active,
        backward,
    )
    return take_over(spec, results)
