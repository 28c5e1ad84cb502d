"""Turns a tape into a block, in which no value is ever written to.

    y = x * 2                 t0 = mul(x, 2)
    y[0].mul_(3)              t1 = select(t0, 0, 0)
    return y                  t2 = mul(t1, 3)
                              t3 = select_scatter(t0, t2, 0, 0)

A write gives the tensor a new value. If the tensor is a view, each tensor beneath it gets a new
value too, and the other views of these are taken again when they are next read.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from ..exceptions import CaptureError
from ..ir.control import ControlOp
from ..ir.nodes import Block, Mask, Node, Op, TensorSpec, Var, live_nodes
from ..ir.ops import PYTHON, STRAIGHT_THROUGH, Aten, Constant, Scatter, aten_op, on_copy
from ..torch_private import aten, storage_id
from .tape import (
    GRAD_OFF,
    IN_BACKWARD,
    IN_CUSTOM_FUNCTION,
    Overload,
    Tape,
    TapeEntry,
    decode,
    type_of,
)

DETACH, CLONE, ALIAS = (aten_op(op.default) for op in (aten.detach, aten.clone, aten.alias))


class NestedCall(NamedTuple):
    """The `op` of a tape's entry for a control-flow operator."""

    operator: ControlOp
    blocks: tuple[Block | str, ...]
    """For each body, its usual block; or its name, if it never ran."""
    needs: Mask = ()
    """In a direct call, which inputs of the blocks may be given a gradient."""
    gives: Mask = ()
    """In a direct call, which results require one. One more result then holds the frames."""
    note: str = ""


@dataclass
class TapedBlock:
    """A block, and how it relates to the tape that it was made from."""

    block: Block = field(init=False)
    slots: dict[Var, int] = field(default_factory=dict)
    positions: dict[Node, int] = field(default_factory=dict)
    """The entry that each node stands for. Those that the rewriting adds have none."""
    overwritten: set[Var] = field(default_factory=set)
    """The values that their tensors no longer hold when the body returns."""
    volatile: set[Var] = field(default_factory=set)
    """The values of the outer tensors that the body writes to, such as buffers."""
    written: list[int] = field(default_factory=list)
    """The slots of those tensors."""
    statistics: list[int] = field(default_factory=list)
    """The slots of batch norm's running statistics. Their version counters miss its writes."""
    calls: dict[Node, tuple[NestedCall, Var]] = field(default_factory=dict)
    """For each direct call inside, the value that holds its frames."""


@dataclass(eq=False)
class _SharedMemory:
    """What a tensor shares with its views."""

    input: int | None = None
    """The slot of the block's input that owns it."""
    writes: int = 0
    values: list[Var] = field(default_factory=list)
    seen_by_call: bool = False


@dataclass(eq=False)
class _TrackedTensor:
    slot: int
    value: Var
    memory: _SharedMemory
    writes: int = 0
    """How many of the memory's writes `value` reflects."""
    base: "_TrackedTensor | None" = None
    view: Node | None = None
    position: int = 0


def to_block(
    tape: Tape, outputs: Sequence[int | str | None], name: str, in_formula: bool = False
) -> TapedBlock:
    """`outputs` are from `tape.refer`. In a formula each `detach` is dropped: autograd runs those
    to unpack saved tensors, which keep their history."""
    rewriter = _Rewriter(tape, outputs, in_formula)
    for position, entry in enumerate(tape.entries):
        rewriter.add(position, TapeEntry(*entry))
    if not in_formula:
        rewriter.check_memory()
    results = [rewriter.operand(output) for output in outputs]
    taped = rewriter.taped
    taped.block = Block(name, rewriter.inputs, live_nodes(rewriter.nodes, results), results)
    return taped


class _Rewriter:
    def __init__(self, tape: Tape, outputs: Sequence[Any], in_formula: bool) -> None:
        self.tape = tape
        self.uses = Counter(outputs)
        for op, args, kwargs, *_ in tape.entries:
            if isinstance(op, NestedCall):
                self.uses.update(args)
            else:
                decode((list, (*args, *dict(kwargs).values())), lambda n: self.uses.update([n]))
        self.in_formula = in_formula
        self.taped = TapedBlock()
        self.nodes: list[Node] = []
        self.tensors: dict[int, _TrackedTensor] = {}
        self.next_slot = tape.parameters
        self.reshaped = any(getattr(entry[0], "changes_shape", False) for entry in tape.entries)
        slots = [*range(tape.parameters), *(~n for n in range(len(tape.captures.tensors)))]
        self.inputs = [Var(type_of(tape[slot])) for slot in slots]
        for slot, value in zip(slots, self.inputs, strict=True):
            self._track(slot, value, _SharedMemory(input=slot))

    def operand(self, reference: int | str | None) -> Var | None:
        if not isinstance(reference, str):
            return None if reference is None else self._read(reference)
        self.nodes.append(Node(PYTHON, [], [Var(reference)]))
        return self.nodes[-1].outputs[0]

    def add(self, position: int, entry: TapeEntry) -> None:
        slots = range(self.next_slot, self.next_slot + entry.results)
        self.next_slot = slots.stop
        if isinstance(entry.op, NestedCall):
            node = self._add_call(entry, slots)
        else:
            node = self._add_aten(entry.op, entry, slots, position)
        if node is not None:
            self.taped.positions[node] = position

    def check_memory(self) -> None:
        """`y.data = z` runs no operator. It shows only in that `y` now has the memory of `z`."""
        makers: dict[int, Node | None] = {}
        for tensor in self.tensors.values():
            maker, is_input = tensor.view, tensor.memory.input is not None
            is_own = maker and not (maker.op is ALIAS or "unsafe" in maker.op.name)
            if tensor.value.is_tensor and not tensor.base and (is_own or is_input):
                first = makers.setdefault(storage_id(self.tape[tensor.slot]), maker)
                if first is not maker:
                    raise CaptureError("it assigns to a tensor's .data", maker and maker.site)

    def _add_call(self, entry: TapeEntry, slots: range) -> Node:
        call: NestedCall = entry.op
        outputs = [Var(type_of(self.tape[slot])) for slot in slots[: len(call.gives) or None]]
        args = [self.operand(reference) for reference in entry.args]
        node = Node(call.operator, args, outputs, site=entry.site)
        node.blocks = [_shown(call, index, node) for index in range(len(call.blocks))]
        self.nodes.append(node)
        for slot, value in zip(slots, outputs, strict=False):
            self._track(slot, value, _SharedMemory())
        # The call's results may be views of its arguments, and it may have saved either.
        for slot in (*entry.args, *slots[: len(outputs)]):
            if isinstance(slot, int):
                self.tensors[slot].memory.seen_by_call = True
        if call.gives:
            frames = Var("stack")
            self.taped.calls[node] = call, frames
            self.taped.slots[frames] = slots[-1]
        return node

    def _add_aten(self, op: Overload, entry: TapeEntry, slots: range, position: int) -> Node | None:
        if entry.grad_mode == IN_CUSTOM_FUNCTION:
            raise CaptureError("it uses a custom Function or a module's backward hook", entry.site)
        if entry.grad_mode == IN_BACKWARD and not self.in_formula:
            raise CaptureError("it runs a backward pass", entry.site)
        args = [decode(item, self._read) for item in entry.args]
        kwargs = {name: decode(item, self._read) for name, item in entry.kwargs}
        outputs = [Var(self._type(slot, position, entry)) for slot in slots]
        node = Node(self._op(op, entry, position), args, outputs, kwargs, site=entry.site)
        node.no_grad = entry.grad_mode == GRAD_OFF
        if (self.in_formula and node.op in (DETACH, ALIAS)) or self._resolves_a_bit(node, slots):
            self.tensors[slots[0]] = self.tensors[entry.args[0]]
            return None
        if node.op is DETACH and self._is_factorys_result(entry.args[0]):
            tensor = self.tensors[slots[0]] = self.tensors[entry.args[0]]
            tensor.slot = self.taped.slots[tensor.value] = slots[0]
            assert tensor.view
            if not _is_factory(tensor.view):
                tensor.view.no_grad = True  # its inputs may need a gradient in a later call
            return None
        if op.written:
            self._write(op, node, self.tensors[entry.args[0]], slots[0])
            return node
        self.nodes.append(node)
        base = self.tensors[entry.args[0]] if op.overload.is_view and entry.args else None
        for index, (slot, value) in enumerate(zip(slots, outputs, strict=True)):
            tensor = self._track(slot, value, base.memory if base else _SharedMemory())
            tensor.base, tensor.view, tensor.position = base, node, index
        if op.is_batch_norm:
            self.taped.volatile.update(filter(None, args[3:5]))
            if args[5]:
                self.taped.statistics += (s for s in entry.args[3:5] if type(s) is int)
        return node

    def _resolves_a_bit(self, node: Node, slots: range) -> bool:
        """Whether this is the clone by which PyTorch works out a lazy `conj` or `neg`. Autograd
        does not see it, so the graph leaves it out too."""
        if node.op is not CLONE or node.no_grad or self.tape[slots[0]].requires_grad:
            return False
        source = self.tape[self.taped.slots[node.args[0]]]
        return source.requires_grad and (source.is_conj() or source.is_neg())

    def _is_factorys_result(self, slot: int) -> bool:
        """`torch.zeros` and its like return a detached alias of what the mode saw them make."""
        tensor = self.tensors[slot]
        is_new = tensor.memory.input is None and not (tensor.base or tensor.memory.seen_by_call)
        is_new = is_new and not tensor.memory.writes
        is_new = is_new and tensor.view is not None and len(tensor.view.outputs) == 1
        return is_new and self.uses[slot] == 1 and not self.tape[slot].requires_grad

    def _op(self, op: Overload, entry: TapeEntry, position: int) -> Op:
        name = op.overload.__name__
        if name.startswith("as_strided"):
            raise CaptureError(f"{name} depends on how its input lies in memory", entry.site)
        if op.is_literal:
            return ALIAS if entry.args else Constant(self.tape.literals.get(position))
        if not op.written:
            return aten_op(op.overload)
        if op.written == [0] and entry.results == 1 and entry.args and type(entry.args[0]) is int:
            if not op.changes_shape:
                return on_copy(op.overload)
            packet, _, overload = name.partition(".")
            view = getattr(
                getattr(aten, packet.removesuffix("_"), None), overload or "default", None
            )
            if view is not None and view.is_view:
                return aten_op(view)
        raise CaptureError(f"{name} writes in a way that a graph cannot hold", entry.site)

    def _type(self, slot: int, position: int, entry: TapeEntry) -> Any:
        """The type that a result had then, even if `squeeze_` or the like has changed it since."""
        item = self.tape[slot]
        if isinstance(item, Tensor) and self.reshaped:
            for op, args, *_, detail in self.tape.entries[position + 1 :]:
                if isinstance(op, Overload) and op.changes_shape and self.tape[args[0]] is item:
                    return detail
        return type_of(item, entry.site)

    def _track(self, slot: int, value: Var, memory: _SharedMemory) -> _TrackedTensor:
        tensor = self.tensors[slot] = _TrackedTensor(slot, value, memory)
        self._set(tensor, value)
        return tensor

    def _set(self, tensor: _TrackedTensor, value: Var) -> None:
        tensor.value, tensor.writes = value, tensor.memory.writes
        tensor.memory.values.append(value)
        self.taped.slots[value] = tensor.slot
        if tensor.memory.input is not None and tensor.memory.writes:
            self.taped.volatile.add(value)

    def _read(self, slot: int) -> Var:
        for tensor in reversed(_chain(self.tensors[slot])):
            if tensor.writes != tensor.memory.writes:
                assert tensor.view and tensor.base
                outputs = [Var(output.type) for output in tensor.view.outputs]
                args = [tensor.base.value, *tensor.view.args[1:]]
                self.nodes.append(replace(tensor.view, args=args, outputs=outputs))
                self._set(tensor, outputs[tensor.position])
        return self.tensors[slot].value

    def _write(self, op: Overload, node: Node, target: _TrackedTensor, slot: int) -> None:
        memory, chain = target.memory, _chain(target)
        root, old = chain[-1], chain[-1].value
        if memory.seen_by_call and memory.input is None:
            problem = "writes to an argument or a result of a nested operator"
        elif op.changes_shape and (memory.input is not None or len(memory.values) > 1):
            problem = "changes the shape of a tensor that has other names"
        elif memory.input is None and any(t.view and t.view.op is DETACH for t in chain[:-1]):
            problem = "writes through a detached alias"
        else:
            problem = ""
        if problem:
            raise CaptureError(f"{op.overload.__name__} {problem}", node.site)

        self._read_autograds_copy(node)
        self.nodes.append(node)
        self.taped.overwritten.update(memory.values)
        if memory.input is not None:
            self.taped.volatile.update(memory.values)
            self.taped.written.append(memory.input)
        memory.values, memory.writes = [], memory.writes + 1
        self.tensors[slot] = target
        self._set(target, node.outputs[0])
        for part, base in pairwise(chain):
            assert part.view and isinstance(part.view.op, Aten)
            args = [base.value, part.value, *part.view.args[1:]]
            op_, result = Scatter(part.view.op, part.position), Var(base.value.type)
            self.nodes.append(
                replace(node, op=op_, args=args, kwargs=part.view.kwargs, outputs=[result])
            )
            self._set(base, result)
        if node.no_grad and memory.input is None and self.tape[root.slot].requires_grad:
            result = Var(root.value.type)
            self.nodes.append(Node(STRAIGHT_THROUGH, [old, root.value], [result], site=node.site))
            self.taped.overwritten.update(memory.values)
            memory.values, memory.writes = [], memory.writes + 1
            self._set(root, result)

    def _read_autograds_copy(self, node: Node) -> None:
        """If a write's backward needs the old value, autograd clones that just before. The node
        then reads the clone, which lives on."""
        last = next((each for each in reversed(self.nodes) if each.op is not DETACH), None)
        is_copy = last and last.op is CLONE and last.args[0] is node.args[0] and not last.kwargs
        if last and is_copy and last.no_grad == node.no_grad:
            node.args = [last.outputs[0], *node.args[1:]]


def padded(block: Block, types: Sequence[TensorSpec | str]) -> Block:
    """The block with inputs of all these types: it lacks the captures that were found after it."""
    missing = [Var(kind) for kind in types[len(block.inputs) :]]
    return replace(block, inputs=[*block.inputs, *missing]) if missing else block


def _shown(call: NestedCall, index: int, node: Node) -> Block:
    operator, block = call.operator, call.blocks[index]
    if isinstance(block, str):
        outputs = [None] * (1 if index < operator.tests else len(node.outputs))
        block = Block(
            block, [], [], outputs, "did not run" if operator.selectors else "has no graph"
        )
    elif call.note and index >= operator.tests:
        block = replace(block, note=call.note)
    return padded(block, [arg.type if arg else "None" for arg in node.args[operator.selectors :]])


def _is_factory(node: Node) -> bool:
    name = node.op.name
    return not node.inputs or name.startswith("new_") or name.endswith("_like")


def _chain(tensor: _TrackedTensor) -> list[_TrackedTensor]:
    """The tensor, what it is a view of, and so on."""
    chain = [tensor]
    while chain[-1].base:
        chain.append(chain[-1].base)
    return chain
