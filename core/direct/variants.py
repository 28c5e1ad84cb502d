"""The blocks of direct calls. Iterations with equal tapes share one *variant*.

Most loops have two: the first iteration's carry often needs no gradient, and the others' do.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor

from ..autodiff.activity import active_values
from ..autodiff.reverse import CallBackward, Derivative, Policy, Walk
from ..autodiff.rules import rules_in_force
from ..errors import CaptureError
from ..ir.builder import Builder, cotangents_of
from ..ir.control import Groups
from ..ir.nodes import Node, Value
from ..observer import Residuals
from ..taping.handler import Body
from ..taping.input_names import name_inputs
from ..taping.rewrite import CLONE, Captured, to_block
from ..taping.tape import Tape
from .replay import CONTEXT, Replay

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
        views = (node for node in block.nodes if node.no_grad and _is_view(node))
        unseen = captured.overwritten.union(*(node.outputs for node in views))
        values = [*(value for node in block.nodes for value in node.outputs), *block.inputs]
        self._checked = [
            v for v in values if v.differentiable and v in captured.slots and v not in unseen
        ]
        self._slots = [captured.slots[value] for value in self._checked]
        self._flags = [value in self.active for value in self._checked]
        self._own = [slot for slot in compress(self._slots, self._flags) if slot >= 0]

    @cached_property
    def derivative(self) -> Derivative:
        return _DirectWalk(self).run((True,) * len(self.block.outputs))

    @cached_property
    def saved_slots(self) -> list[int | None]:
        return [self.captured.slots.get(value) for value in self.derivative.saved]

    @cached_property
    def reread_slots(self) -> list[int]:
        """The saved tensors from which the backward recomputes."""
        found = self.derivative
        again = set(self.block.nodes).intersection(found.backward.nodes)
        read = {value for node in again for value in node.inputs if value.is_tensor}
        return [self.captured.slots[value] for value in found.saved if value in read]

    @cached_property
    def outline(self) -> str:
        """Equal for variants that differ only in strides, and in what needs a gradient."""
        nodes = (node for node in self.block.nodes if node.op is not CLONE)
        return repr([(node.op.name, node.arguments(lambda _: None)) for node in nodes])

    def check(self, items: Sequence[Any]) -> list[Tensor]:
        """Catches what no operator shows: `detach_()`, `requires_grad_()`, a custom Function.

        Returns the tensors that require a gradient, but for the captures.
        """
        flags = [items[slot].requires_grad for slot in self._slots]
        if flags != self._flags:
            value = next(compress(self._checked, map(ne, flags, self._flags)))
            site = next((node.site for node in self.block.nodes if value in node.outputs), None)
            raise CaptureError("it changes whether a tensor requires a gradient", site)
        for slot in self.captured.written:
            if items[slot].requires_grad:
                raise CaptureError("it writes to an outer tensor that requires a gradient")
        return [*map(items.__getitem__, self._own)]


def variant_of(tape: Tape, results: Sequence[Any], body: Body | None, policy: Residuals) -> Variant:
    outputs, name = tuple(map(tape.refer, results)), body.name if body else "forward"
    settings = policy, rules_in_force(), torch.get_default_dtype()
    key = tuple(tape.entries), outputs, tape.key, tape.captures.key, name, settings
    variant = _variants.get(key)
    if variant is None:
        if len(_variants) >= _KEPT:
            _variants.clear()
        captured = to_block(tape, outputs, name)
        name_inputs(captured.block, body, tape)
        variant = _variants[key] = Variant(captured, tape, policy)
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
