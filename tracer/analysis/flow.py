"""The data flow of a recording, as arrays: what every analysis scans."""

from collections.abc import Collection
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..query.names import short_op
from ..store import (
    NONE,
    Column,
    Event,
    OperandFlag,
    Role,
    ScopeFlag,
    ScopeKind,
    Store,
    TensorType,
    decode_type,
)


@lru_cache(maxsize=4096)
def family(op: str) -> str:
    """`add` for `aten.add.Tensor`, `aten.add_.Tensor` and `aten._foreach_add_.List`.

    An operator that is not ATen's is a family of its own.
    """
    if not op.startswith("aten."):
        return op
    name = short_op(op).removeprefix("_foreach_")
    # normal reads its means, and normal_ reads nothing.
    return name if name == "normal_" else name.removesuffix("_")


def has(flags: Any, flag: int) -> Any:
    """Whether a flag is set, in one entry or in each of a column."""
    return flags & int(flag) != 0


def _type_of(recording: Store, value: int) -> TensorType:
    tables = recording.tables
    return decode_type(recording.texts[tables.contents.type[tables.values.content[value]]])


class Flow:
    """A recording with the indexes that the analyses share. Each is built on first use."""

    def __init__(self, recording: Store) -> None:
        self.recording = recording
        tables = recording.tables
        self.steps, self.operands, self.values = tables.steps, tables.operands, tables.values
        self.contents, self.scopes, self.ports = tables.contents, tables.scopes, tables.ports
        self.array = lru_cache(maxsize=8)(recording.array)
        self.type = lru_cache(maxsize=64)(partial(_type_of, recording))

    def op(self, step: int) -> str:
        return self.recording.text(self.steps.op[step])

    def family(self, step: int) -> str:
        return family(self.op(step))

    @cached_property
    def collectives(self) -> set[str]:
        """The recording's operators that exchange tensors with other processes."""
        ops = map(self.recording.text, self._ops)
        return {op for op in ops if op.startswith(("c10d.", "_c10d_functional."))}

    def is_collective(self, step: int) -> bool:
        return step != NONE and self.op(step) in self.collectives

    def name(self, value: int) -> str:
        return self.recording.text(self.values.name[value])

    def is_float(self, value: int) -> bool:
        return "float" in self.type(value).dtype or "complex" in self.type(value).dtype

    def producer(self, value: int) -> int:
        return int(self.values.producer[value])

    def inputs(self, step: int) -> list[int]:
        return self.operands.value[self._starts[step] : self._middles[step]].tolist()

    def outputs(self, step: int) -> list[int]:
        return self.operands.value[self._middles[step] : self._starts[step + 1]].tolist()

    def steps_of(self, families: Collection[str]) -> NDArray[np.bool_]:
        """For each step, whether its operator is of one of these families."""
        chosen = np.zeros(len(self.recording.texts), bool)
        chosen[[op for op in self._ops if family(self.recording.texts[op]) in families]] = True
        return chosen[self.steps.op]

    def steps_with(self, operands: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each step, whether it has one of these operand rows."""
        found = np.zeros(len(self.steps), bool)
        found[self.operands.step[operands]] = True
        return found

    def scopes_of(self, kind: ScopeKind) -> Column:
        """The scopes of a kind, without their backward mirrors and resumptions."""
        rows = np.flatnonzero(self.scopes.kind == kind)
        return rows[self.scopes.original[rows] == rows]

    def ports_of(self, kind: ScopeKind, role: Role) -> Column:
        return np.flatnonzero(
            (self.ports.role == role) & (self.scopes.kind[self.ports.scope] == kind)
        )

    def enclosing(self, step: int, *kinds: ScopeKind) -> list[int]:
        """The scopes of these kinds that hold a step, outermost first."""
        path = self.recording.path(self.steps.scope[step])
        return [scope for scope in path if self.scopes.kind[scope] in kinds]

    def ancestors(self, values: Collection[int], through: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each value, whether it flows into one of `values` along the chosen input rows."""
        rows = np.flatnonzero(through | self.is_output)[::-1]
        reached = bytearray(len(self.values))
        for value in values:
            reached[value] = True
        needed = NONE
        columns = (self.operands.step, self.operands.value, self.is_output)
        for step, value, is_output in zip(*(c[rows].tolist() for c in columns), strict=True):
            if not is_output:
                if step == needed:
                    reached[value] = True
            elif reached[value]:
                needed = step
        return np.frombuffer(reached, bool)

    @cached_property
    def is_output(self) -> NDArray[np.bool_]:
        return has(self.operands.flags, OperandFlag.OUTPUT)

    @cached_property
    def nans(self) -> Column:
        """For each value; -1 where it was not measured."""
        return self.contents.nans[self.values.content]

    @cached_property
    def infs(self) -> Column:
        return np.where(self.nans == NONE, NONE, self.contents.infs[self.values.content])

    @cached_property
    def nonfinite(self) -> NDArray[np.bool_]:
        return (self.nans > 0) | (self.infs > 0)

    @cached_property
    def norms(self) -> Column:
        return np.where(self.nans == NONE, np.nan, self.contents.norm[self.values.content])

    @cached_property
    def passes(self) -> Column:
        """The backward passes that no other holds, in order."""
        rows = np.flatnonzero(self.scopes.kind == ScopeKind.PASS)
        return rows[~has(self.scopes.flags[self.scopes.parent[rows]], ScopeFlag.BACKWARD)]

    @cached_property
    def loss_ports(self) -> Column:
        """The port rows whose primal is a root of an outermost pass."""
        rows = self.ports_of(ScopeKind.PASS, Role.RECEIVED)
        return rows[
            np.isin(self.ports.scope[rows], self.passes) & (self.ports.primal[rows] != NONE)
        ]

    @cached_property
    def gaps(self) -> Column:
        return np.flatnonzero(self.steps_of({Event.DROPPED}))

    @cached_property
    def _ops(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.steps.op)).tolist()

    @cached_property
    def _starts(self) -> Column:
        counts = np.bincount(self.operands.step, minlength=len(self.steps))
        return np.concatenate([[0], np.cumsum(counts)])

    @cached_property
    def _middles(self) -> Column:
        inputs = self.operands.step[~self.is_output]
        return self._starts[:-1] + np.bincount(inputs, minlength=len(self.steps))
