"""The blocks of direct calls. Iterations with equal tapes share one *variant*.

Most loops have two: the first iteration's carry often needs no gradient, and the others' do.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from .activity import active_values
from .builder import Builder, cotangents_of
from .errors import CaptureError
from .graph import Node, Value
from .observer import Residuals
from .operators.base import Groups
from .replay import CONTEXT, Replay
from .reverse import CallBackward, Derivative, Policy, Walk
from .rewrite import CLONE, Captured
from .tape import Tape

_KEPT = 1024
_variants: dict[Any, "Variant"] = {}


class Variant:
    def __init__(self, captured: Captured, tape: Tape, residuals: Residuals) -> None:
        self.captured = captured
        self.block = block = captured.block
        self.residuals: Residuals = residuals
        self.mask = tuple(_requires_grad(tape[captured.slots[value]]) for value in block.inputs)
        known = {node: call.gives for node, (call, _) in captured.calls.items()}
        self.active = active_values(block, self.mask, known)
        # A view that is taken with gradients off still says that it requires one.
        skipped = (
            v for node in block.nodes if node.no_grad and _is_view(node) for v in node.outputs
        )
        unseen = captured.overwritten.union(skipped)
        made = (v for node in block.nodes for v in node.outputs)
        self.expected = [
            (captured.slots[value], value in self.active)
            for value in (*made, *block.inputs)
            if value.differentiable and value in captured.slots and value not in unseen
        ]
        """Whether each tensor requires a gradient, if the block is all that happened to it."""

    @cached_property
    def derivative(self) -> Derivative:
        return _DirectWalk(self).run((True,) * len(self.block.outputs))

    @cached_property
    def saved_slots(self) -> list[int | None]:
        return [self.captured.slots.get(value) for value in self.derivative.saved]

    @cached_property
    def outline(self) -> str:
        """Equal for variants that differ only in strides, and in what needs a gradient."""
        nodes = (node for node in self.block.nodes if node.op is not CLONE)
        return repr([(node.op.name, node.arguments(lambda _: None)) for node in nodes])

    def check(self, tape: Tape) -> None:
        """Catches what no operator shows: `detach_()`, `requires_grad_()`, a custom Function."""
        items = tape.items + tape.captures.tensors[::-1]
        for slot, expected in self.expected:
            if items[slot].requires_grad is not expected:
                nodes = (
                    n for n in self.block.nodes if slot in map(self.captured.slots.get, n.outputs)
                )
                site = next((node.site for node in nodes), None)
                raise CaptureError("it changes whether a tensor requires a gradient", site)
        for slot in self.captured.written:
            if items[slot].requires_grad:
                raise CaptureError("it writes to an outer tensor that requires a gradient")


def variant_for(key: Any, make: Callable[[], Variant]) -> Variant:
    variant = _variants.get(key)
    if variant is None:
        if len(_variants) >= _KEPT:
            _variants.clear()
        variant = _variants[key] = make()
    return variant


def _requires_grad(item: Any) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


def _is_view(node: Node) -> bool:
    return getattr(getattr(node.op, "overload", None), "is_view", False)


class _DirectWalk(Walk):
    """The residuals are the very tensors that the body made, and some are gone by its end."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant.block, variant.active, Policy(variant.residuals))
        self.captured = variant.captured

    def can_recompute(self, node: Node) -> bool:
        gone, volatile = self.captured.overwritten, self.captured.volatile
        return node.op.repeatable and all(
            value not in volatile and (value in self.recomputable or value not in gone)
            for value in node.inputs
        )

    def check_reads(self, node: Node, reads: Sequence[Value]) -> None:
        if not self.captured.overwritten.isdisjoint(reads):
            raise CaptureError(f"it overwrites a tensor that {node.op.name} saved", node.site)

    def reversal(self, node: Node) -> "_DirectCall":
        return _DirectCall(self, node)


class _DirectCall(CallBackward):
    """A call that has run. Each of its frames knows its own variant, and so its own backward."""

    def __init__(self, walk: _DirectWalk, node: Node) -> None:
        call, frames = walk.captured.calls[node]
        super().__init__(walk, node, call.needs)
        self.selector = 0
        self.tapes = [frames]
        walk.need([frames, CONTEXT])

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Value],
        cotangents: Sequence[Value],
        sums: Sequence[Value] = (),
        branch: int = 0,
    ) -> Groups:
        d = Groups(*map(cotangents_of, self.inputs))
        op = Replay(self.given, self.needed, self.operator.carries)
        body.emit(op, [CONTEXT, *frames, *cotangents, *sums], [*d.carries, *d.xs, *d.captures])
        return d
