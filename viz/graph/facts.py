"""What a drawing asks about single steps and values: operands, names and sizes."""

import json
from typing import NamedTuple

import numpy as np

from ...tracer.recording import Recording
from ...tracer.store import (
    NONE,
    Column,
    OperandFlag,
    Role,
    StepFlag,
    TensorType,
    decode_stack,
    decode_type,
    rows_of,
)
from ..text.words import number, operator_label, plain
from .model import Quantity

_LONGEST_VIEW_CHAIN = 6
_MOST_NAMED = 64
_LONGEST_ARGUMENTS = 200
_OUTPUT, _SAVED = OperandFlag.OUTPUT.value, OperandFlag.SAVED.value


class Operands(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    saved: list[int]


class Facts:
    """Reads a recording's columns for one drawing."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.tables = recording.tables
        self.carries: dict[int, str] = {}
        """Values that go by the name of the carry that they are in this iteration."""
        self._operands: dict[int, Operands] = {}

    def operands(self, step: int) -> Operands:
        if step not in self._operands:
            table = self.tables.operands
            rows = rows_of(table.step, step, step + 1)
            values, flags = table.value[rows], table.flags[rows]
            made = flags & _OUTPUT != 0
            chosen = values[~made], values[made], values[flags & _SAVED != 0]
            self._operands[step] = Operands(*(column.tolist() for column in chosen))
        return self._operands[step]

    def arity(self, step: int) -> int:
        """How many inputs and outputs it has. An `unbind` has as many as its loop is long."""
        rows = rows_of(self.tables.operands.step, step, step + 1)
        return rows.stop - rows.start

    def gradients(self, row: int, role: Role) -> list[tuple[int, int]]:
        """The (gradient, primal) pairs that a scope received or handed."""
        ports = self.tables.ports
        rows = rows_of(ports.scope, row, row + 1)
        chosen = ports.role[rows] == role.value
        values, primals = ports.value[rows][chosen], ports.primal[rows][chosen]
        return list(zip(values.tolist(), primals.tolist(), strict=True))

    def port_count(self, row: int) -> int:
        rows = rows_of(self.tables.ports.scope, row, row + 1)
        return rows.stop - rows.start

    def has(self, step: int, flag: StepFlag) -> bool:
        return bool(self.tables.steps.flags.item(step) & flag.value)

    def op(self, step: int) -> str:
        return self.recording.text(self.tables.steps.op.item(step))

    def label(self, step: int) -> str:
        return operator_label(self.op(step))

    def constant(self, step: int) -> str:
        """A Python number that is the step's second operand: the 3 of `x ** 3`."""
        text = self.recording.text(self.tables.steps.arguments.item(step))
        arguments = json.loads(text) if 0 < len(text) < _LONGEST_ARGUMENTS else {}
        constant = arguments.get("other", arguments.get("exponent"))
        return number(constant) if isinstance(constant, int | float) else ""

    def line(self, stack: int) -> int:
        sites = decode_stack(self.recording.text(stack))
        return sites[0].line if sites else 0

    def step_line(self, step: int) -> int:
        return self.line(self.tables.steps.stack.item(step))

    def is_view(self, step: int) -> bool:
        """Whether a step only shows one tensor in another way. `split` is a fork, so it is not."""
        if not self.has(step, StepFlag.VIEW) or self.label(step) == "tensor":
            return False
        return self.arity(step) == 2 and len(self.operands(step).outputs) == 1

    def names_leaf(self, text: int) -> bool:
        """Whether an operator of this name is the one that fills a leaf's `.grad`."""
        return self.recording.text(text).endswith("AccumulateGrad")

    def producer(self, value: int) -> int:
        return self.tables.values.producer.item(value)

    def type(self, value: int) -> TensorType:
        text = self.tables.contents.type.item(self.tables.values.content.item(value))
        return decode_type(self.recording.texts[text])

    def shape(self, value: int) -> str:
        return "×".join(map(str, self.type(value).shape))

    def as_named(self, value: int) -> int:
        """The value, or the reshaping of it that comes next if the user named only that."""
        shown, step = value, self.producer(value)
        if step == NONE:
            return value
        for view in range(step + 1, min(step + _LONGEST_VIEW_CHAIN, len(self.recording))):
            if self._own_name(shown) or not self.is_view(view) or self.label(view) == "detach":
                break
            (base,), (result,), _ = self.operands(view)
            if base != shown or self.type(result).size != self.type(value).size:
                break
            shown = result
        return shown if self._own_name(shown) else value

    def given_name(self, value: int) -> str:
        """The user's name, or empty."""
        return self._own_name(value) or self._own_name(self.as_named(value))

    def result_name(self, step: int) -> str:
        outputs = self.operands(step).outputs if self.arity(step) <= _MOST_NAMED else []
        names = dict.fromkeys(filter(None, map(self.given_name, outputs)))
        return ", ".join(names) if len(names) < 5 else ""

    def name(self, value: int) -> str:
        """The user's name, `weight.t` for a view, or else the operator that made it."""
        suffix = ""
        for _ in range(_LONGEST_VIEW_CHAIN):
            step = self.producer(value)
            if name := self.given_name(value):
                return name + suffix
            if step == NONE:
                return "tensor"
            if not self.is_view(step):
                break
            suffix = ".view" if suffix else f".{self.label(step)}"
            value = self.operands(step).inputs[0]
        return self.label(self.producer(value)) if self.producer(value) != NONE else "tensor"

    def quantity(self, value: int) -> Quantity:
        contents, row = self.tables.contents, self.tables.values.content.item(value)
        nans = contents.nans.item(row)
        if nans == NONE:
            return Quantity(value, None)
        fault = "NaN" if nans else "inf" if contents.infs.item(row) else ""
        type_ = self.type(value)
        signed = type_.size == 1 and not fault and not type_.dtype.startswith("complex")
        return Quantity(value, (contents.mean if signed else contents.norm).item(row), fault)

    def total(self, values: Column) -> Quantity:
        """The size of several values together."""
        contents, rows = self.tables.contents, self.tables.values.content[values]
        rows = rows[contents.nans[rows] != NONE]
        fault = "NaN" if contents.nans[rows].any() else "inf" if contents.infs[rows].any() else ""
        with np.errstate(all="ignore"):
            norm = np.nan if fault == "NaN" else float(np.hypot.reduce(contents.norm[rows]))
        return Quantity(int(values[0]), norm if len(rows) else None, fault, len(values))

    def _own_name(self, value: int) -> str:
        name = self.carries.get(value) or self.recording.text(self.tables.values.name.item(value))
        return plain(name)
