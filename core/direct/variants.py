"""The blocks of direct calls. Iterations with equal tapes share one *variant* of the body.

Most loops have two, because the first iteration's carry often needs no gradient and the others' do.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor

from ..autodiff.activity import active_values
from ..autodiff.derivative import Derivative, derive
from ..autodiff.halves import CallGraphs
from ..autodiff.recomputation import repeatable_nodes
from ..autodiff.rules import rules_in_force
from ..exceptions import CaptureError
from ..ir.builder import Builder, cotangents_of
from ..ir.control import Cotangents, Groups, Reversal
from ..ir.nodes import Node, Var
from ..ir.ops import Aten, Pullback
from ..observer import Residuals
from ..taping.handler import Body
from ..taping.input_names import name_inputs
from ..taping.pytrees import requires_grad
from ..taping.rewrite import CLONE, TapedBlock, to_block
from ..taping.tape import Tape
from .replay import CONTEXT, replay_op

_KEPT = 1024
_variants: dict[Any, "Variant"] = {}


class Variant:
    def __init__(self, taped: TapedBlock, tape: Tape, residuals: Residuals) -> None:
        self.taped = taped
        self.block = block = taped.block
        self.residuals: Residuals = residuals
        self.mask = tuple(requires_grad(tape[taped.slots[value]]) for value in block.inputs)
        known = {node: call.gives for node, (call, _) in taped.calls.items()}
        self.active = active_values(block, self.mask, known)
        # `check` skips views taken with gradients off: they claim to require one, but get none.
        off = (node for node in block.nodes if node.no_grad)
        views = (node for node in off if isinstance(node.op, Aten) and node.op.overload.is_view)
        unseen = taped.overwritten.union(*(node.outputs for node in views))
        values = [*(value for node in block.nodes for value in node.outputs), *block.inputs]
        self._checked = [
            v for v in values if v.differentiable and v in taped.slots and v not in unseen
        ]
        self._slots = [taped.slots[value] for value in self._checked]
        self._flags = [value in self.active for value in self._checked]
        self._own = [slot for slot in compress(self._slots, self._flags) if slot >= 0]

    @cached_property
    def derivative(self) -> Derivative:
        """Its residuals are the very tensors that the body made, so none may be overwritten."""
        taped, repeatable = self.taped, []
        if self.residuals == "recompute":
            repeatable = repeatable_nodes(self.block, taped.overwritten, taped.volatile)
        found = derive(self.block, self.active, partial(_DirectReversal, taped), repeatable)
        for node in found.backward.nodes:
            if isinstance(node.op, Pullback) and not taped.overwritten.isdisjoint(node.inputs):
                assert node.origin
                problem = f"it overwrites a tensor that {node.origin.op.name} saved"
                raise CaptureError(problem, node.site)
        return found

    @property
    def graphs(self) -> CallGraphs:
        return CallGraphs(self.block, self.mask, self.residuals)

    @cached_property
    def saved_slots(self) -> list[int | None]:
        return [self.taped.slots.get(value) for value in self.derivative.saved]

    @cached_property
    def reread_slots(self) -> list[int]:
        """The saved tensors from which the backward recomputes."""
        found = self.derivative
        again = set(self.block.nodes).intersection(found.backward.nodes)
        read = {value for node in again for value in node.inputs if value.is_tensor}
        return [self.taped.slots[value] for value in found.saved if value in read]

    @cached_property
    def outline(self) -> str:
        """Equal for variants that differ only in strides, and in what needs a gradient."""
        nodes = (node for node in self.block.nodes if node.op is not CLONE)
        return repr([(node.op.name, node.arguments(lambda _: None)) for node in nodes])

    def check(self, items: Sequence[Any]) -> list[Tensor]:
        """Checks that a run's tensors require a gradient just where the block says that they do.
        `detach_()`, `requires_grad_()` and a custom Function change that, and run no operator.

        Returns those that do, but for the captures.
        """
        flags = [items[slot].requires_grad for slot in self._slots]
        if flags != self._flags:
            value = next(compress(self._checked, map(ne, flags, self._flags)))
            site = next((node.site for node in self.block.nodes if value in node.outputs), None)
            raise CaptureError("it changes whether a tensor requires a gradient", site)
        for slot in self.taped.written:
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
        taped = to_block(tape, outputs, name)
        name_inputs(taped.block, body, tape)
        variant = _variants[key] = Variant(taped, tape, policy)
    return variant


class _DirectReversal(Reversal):
    """A call that has run. Each of its frames knows its own variant, and so its own backward."""

    def __init__(self, taped: TapedBlock, node: Node, cotangents: Cotangents) -> None:
        call, frames = taped.calls[node]
        super().__init__(node, call.needs, cotangents)
        self.selector = 0  # any branch will do: each replays the frame
        self.residuals = [frames]

    def pull_back(
        self,
        body: Builder,
        frames: Sequence[Var],
        cotangents: Sequence[Var],
        sums: Sequence[Var] = (),
        branch: int = 0,
    ) -> Groups:
        d = Groups(*map(cotangents_of, self.inputs))
        op = replay_op(self.given, self.needed.flat(), self.operator.carries)
        body.emit(op, [CONTEXT, *frames, *cotangents, *sums], d.flat())
        return d
