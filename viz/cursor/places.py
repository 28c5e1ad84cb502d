"""The places that a breakpoint or a search names: lines, operators, modules and so on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from ...tracer.query.names import short_op
from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, OperandFlag, ScopeKind, Site, decode_stack, rows_of
from .scanning import enclosing, has_text


class Place(ABC):
    @abstractmethod
    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        """For each step, -1 if it lies elsewhere, or else a number that one visit's steps share."""


@dataclass(frozen=True)
class Line(Place):
    """Holds the steps with this line anywhere on their stack, so a call counts as a whole."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        steps, scopes = recording.tables.steps, recording.tables.scopes

        def repeats_the_line(rows: Column) -> Column:
            repeats = np.isin(
                scopes.kind[rows], (ScopeKind.ITERATION, ScopeKind.PASS, ScopeKind.RUN)
            )
            return repeats & ~has_text(
                recording, scopes.stack[rows], lambda s: bool(self._callers(s))
            )

        stacks, inverse = np.unique(steps.stack[first:stop], return_inverse=True)
        numbers: dict[tuple[Site, ...], int] = {(): NONE}
        calls = [self._callers(recording.text(stack)) for stack in stacks.tolist()]
        call = np.array([numbers.setdefault(c, len(numbers)) for c in calls], np.int64)[inverse]
        around = enclosing(recording, steps.scope[first:stop], repeats_the_line)
        return np.where(call == NONE, NONE, call << 32 | np.maximum(around, 0))

    def _callers(self, stack: str) -> tuple[Site, ...]:
        """This line and the frames that led to it, or nothing if it is not on the stack."""
        sites = decode_stack(stack)
        for depth, site in enumerate(sites):
            if site.line == self.line and site.file == self.file:
                return (Site(self.file, self.line), *sites[depth + 1 :])
        return ()


@dataclass(frozen=True)
class Operator(Place):
    """Holds each call of an operator, and each backward of it."""

    name: str

    def __str__(self) -> str:
        return f"op {self.name}"

    def matches(self, op: str) -> bool:
        return self.name in (op, short_op(op), op.rpartition(".")[0])

    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        steps = recording.tables.steps
        origins = steps.origin[first:stop]
        called = has_text(recording, steps.op[first:stop], self.matches)
        differentiated = (origins != NONE) & has_text(recording, steps.op[origins], self.matches)
        backward = np.where(differentiated, steps.scope[first:stop].astype(int) + len(steps), NONE)
        return np.where(called & ~differentiated, np.arange(first, stop), backward)


@dataclass(frozen=True)
class Module(Place):
    """A module by its path or its class, or a custom Function."""

    name: str

    def __str__(self) -> str:
        return f"module {self.name}"

    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        scopes = recording.tables.scopes

        def is_this(rows: Column) -> Column:
            named = has_text(recording, scopes.name[rows], self.name.__eq__)
            named |= has_text(recording, scopes.detail[rows], self.name.__eq__)
            return named & np.isin(scopes.kind[rows], (ScopeKind.MODULE, ScopeKind.FUNCTION))

        return enclosing(recording, recording.tables.steps.scope[first:stop], is_this)


@dataclass(frozen=True)
class Iteration(Place):
    number: int

    def __str__(self) -> str:
        return f"iteration {self.number}"

    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        scopes = recording.tables.scopes
        return enclosing(
            recording,
            recording.tables.steps.scope[first:stop],
            lambda rows: (
                (scopes.kind[rows] == ScopeKind.ITERATION) & (scopes.index[rows] == self.number)
            ),
        )


@dataclass(frozen=True)
class Variable(Place):
    """Holds the steps that make a value of this name; for one made elsewhere, that read it."""

    name: str

    def __str__(self) -> str:
        return f"variable {self.name}"

    def visits(self, recording: Recording, first: int, stop: int) -> Column:
        operands, values = recording.tables.operands, recording.tables.values
        rows = rows_of(operands.step, first, stop)
        ids = operands.value[rows]
        made = (operands.flags[rows] & OperandFlag.OUTPUT.value != 0) | (
            values.producer[ids] == NONE
        )
        steps = operands.step[rows][made & has_text(recording, values.name[ids], self.name.__eq__)]
        visits = np.full(stop - first, NONE)
        visits[steps - first] = steps
        return visits
