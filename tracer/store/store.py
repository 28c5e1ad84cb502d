"""A recorded run as plain columns, with its rows decoded and indexed."""

import json
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .elements import Blobs, read_array, read_tensor
from .rows import (
    Operand,
    OperatorCall,
    Port,
    Scope,
    Statistics,
    Step,
    TensorType,
    Value,
)
from .run import Run
from .sites import Site, Within
from .tables import (
    NONE,
    Column,
    OperandFlag,
    Role,
    ScopeFlag,
    ScopeKind,
    StepFlag,
    Tables,
    ValueFlag,
    rows_of,
)

if TYPE_CHECKING:
    from torch import Tensor


@lru_cache(maxsize=4096)
def decode_stack(text: str) -> tuple[Site, ...]:
    return tuple(Site(*site) for site in json.loads(text)) if text else ()


@lru_cache(maxsize=4096)
def decode_type(text: str) -> TensorType:
    dtype, shape, strides, device = json.loads(text)
    return TensorType(dtype, tuple(shape), tuple(strides), device)


class _Index:
    """The rows in which a column holds a given id, in order."""

    def __init__(self, column: Column) -> None:
        self._rows = np.argsort(column, kind="stable")
        self._sorted = column[self._rows]

    def __getitem__(self, key: int) -> Column:
        return self._rows[rows_of(self._sorted, key, key + 1)]


class Store:
    """Everything that one run did. `len(recording)` is its number of steps.

    Decode single rows with `step`, `value` and `scope`; scan a whole run through `tables`.
    """

    def __init__(self, tables: Tables, texts: list[str], blobs: Blobs, run: Run) -> None:
        self.tables = tables
        self.texts = texts
        self.blobs = blobs
        self.run = run
        self.answers: dict[Any, Any] = {}
        """The query layer's one cache."""

    def __len__(self) -> int:
        return len(self.tables.steps)

    def text(self, id_: int | Column) -> str:
        return self.texts[int(id_)] if id_ != NONE else ""

    def step(self, id_: int) -> Step:
        steps, operands = self.tables.steps, self.tables.operands
        rows = rows_of(operands.step, id_, id_ + 1)
        flags = operands.flags[rows].tolist()
        # A `stack` may have as many operands as a loop is long, and an enum is slow to call.
        members = {flag: OperandFlag(flag) for flag in set(flags)}
        both = list(map(Operand, operands.value[rows].tolist(), map(members.__getitem__, flags)))
        made = {member for member in members.values() if OperandFlag.OUTPUT in member}
        return Step(
            int(id_),
            self.text(steps.op[id_]),
            json.loads(self.text(steps.arguments[id_]) or "{}"),
            decode_stack(self.text(steps.stack[id_])),
            int(steps.scope[id_]),
            int(steps.origin[id_]),
            StepFlag(int(steps.flags[id_])),
            tuple(operand for operand in both if operand.flags not in made),
            tuple(operand for operand in both if operand.flags in made),
        )

    def value(self, id_: int) -> Value:
        values, contents = self.tables.values, self.tables.contents
        row = values.content[id_]
        statistics = Statistics(*(getattr(contents, f)[row].item() for f in Statistics._fields))
        return Value(
            int(id_),
            self.text(values.name[id_]),
            decode_type(self.texts[contents.type[row]]),
            statistics if statistics.nans != NONE else None,
            int(values.producer[id_]),
            int(values.storage[id_]),
            ValueFlag(int(values.flags[id_])),
            bool(contents.blob[row] != NONE),
        )

    def scope(self, id_: int) -> Scope:
        scopes = self.tables.scopes
        return Scope(
            int(id_),
            ScopeKind(int(scopes.kind[id_])),
            int(scopes.parent[id_]),
            int(scopes.first[id_]),
            int(scopes.stop[id_]),
            self.text(scopes.name[id_]),
            self.text(scopes.detail[id_]),
            int(scopes.index[id_]),
            decode_stack(self.text(scopes.stack[id_])),
            int(scopes.original[id_]),
            int(scopes.origin[id_]),
            ScopeFlag(int(scopes.flags[id_])),
        )

    def ports(self, scope: int, role: Role) -> list[Port]:
        rows = rows_of(self.tables.ports.scope, scope, scope + 1)
        ports = map(self._port, range(rows.start, rows.stop))
        return [port for port in ports if port.role == role]

    def array(self, value: int) -> NDArray[Any] | None:
        """A copy of the elements, if they were kept. bfloat16 and float8 come as float32."""
        located = self._locate(value)
        return read_array(*located) if located else None

    def tensor(self, value: int) -> "Tensor | None":
        """A copy of the elements on the CPU, if they were kept. This imports torch."""
        located = self._locate(value)
        return read_tensor(*located) if located else None

    def children(self, scope: int) -> Column:
        return self._scopes_by_parent[scope]

    def path(self, scope: int) -> list[int]:
        """The scopes from the run down to this one."""
        path = []
        while scope != NONE:
            path.append(int(scope))
            scope = self.tables.scopes.parent[scope]
        return path[::-1]

    def visits(self, scope: int) -> Column:
        """Every row of this scope: the original, then its resumptions and backwards, in order."""
        return self._scopes_by_original[self.tables.scopes.original[scope]]

    def iterations(self, loop: int) -> Column:
        """The original rows of a loop's iterations. One that ran no operator has no row."""
        scopes = self.tables.scopes
        rows = np.concatenate([self.children(visit) for visit in self.visits(loop)])
        return rows[(scopes.kind[rows] == ScopeKind.ITERATION) & (scopes.original[rows] == rows)]

    def within(self, scope: int) -> list[Within]:
        """The iterations that hold a scope (itself too), outermost first.

        For a backward scope they are those in which its forward ran.
        """
        scopes = self.tables.scopes
        for ancestor in reversed(self.path(scope)):
            if scopes.origin[ancestor] != NONE:
                return self.within(int(self.tables.steps.scope[scopes.origin[ancestor]]))
            if (
                scopes.flags[ancestor] & ScopeFlag.BACKWARD
                and scopes.original[ancestor] != ancestor
            ):
                return self.within(scopes.original[ancestor])
        rows = [self.scope(row) for row in self.path(scope)]
        return [
            Within(row.site.file, row.site.line, row.index)
            for row in rows
            if row.kind == ScopeKind.ITERATION and row.site
        ]

    def operator_call(self, scope: int) -> OperatorCall | None:
        """How a loop or conditional was differentiated; None for Python's own loops."""
        row = self.scope(scope)
        if row.kind not in (ScopeKind.LOOP, ScopeKind.CONDITIONAL) or row.name in ("for", "while"):
            return None
        detail = self.scope(row.original).detail
        call = OperatorCall(**json.loads(detail or "{}"))
        return call._replace(branches=tuple(call.branches))

    def backward_scopes(self, step: int) -> Column:
        """The OPERATOR scopes that differentiate a step: one for each pass that reached it."""
        return self._scopes_by_origin[step]

    def consumers(self, value: int) -> Column:
        operands = self.tables.operands
        rows = self._operands_by_value[value]
        return np.unique(operands.step[rows[operands.flags[rows] & OperandFlag.OUTPUT.value == 0]])

    def gradients(self, primal: int) -> list[Port]:
        """The RECEIVED (whole) and HANDED (partial) gradients of a value, by scope."""
        return [self._port(row) for row in self._ports_by_primal[primal]]

    def gradient_primal(self, value: int) -> int:
        """The first value of which this one is a gradient. Add passes one gradient to several."""
        return next(iter(self.primals(value)), NONE)

    def primals(self, value: int) -> list[int]:
        """Every value of which this one is a gradient, or a share of one, in order."""
        primals = self.tables.ports.primal[self._ports_by_value[value]]
        return [primal for primal in dict.fromkeys(primals.tolist()) if primal != NONE]

    def _port(self, row: int) -> Port:
        ports = self.tables.ports
        return Port(
            int(ports.scope[row]),
            Role(int(ports.role[row])),
            int(ports.slot[row]),
            int(ports.value[row]),
            int(ports.primal[row]),
            self.text(ports.name[row]),
        )

    def _locate(self, value: int) -> tuple[NDArray[np.uint8], int, TensorType] | None:
        contents = self.tables.contents
        row = self.tables.values.content[value]
        if contents.blob[row] == NONE:
            return None
        type_ = decode_type(self.texts[contents.type[row]])
        return self.blobs[int(contents.blob[row])], int(contents.offset[row]), type_

    @cached_property
    def _scopes_by_parent(self) -> _Index:
        return _Index(self.tables.scopes.parent)

    @cached_property
    def _scopes_by_original(self) -> _Index:
        return _Index(self.tables.scopes.original)

    @cached_property
    def _scopes_by_origin(self) -> _Index:
        return _Index(self.tables.scopes.origin)

    @cached_property
    def _operands_by_value(self) -> _Index:
        return _Index(self.tables.operands.value)

    @cached_property
    def _ports_by_primal(self) -> _Index:
        return _Index(self.tables.ports.primal)

    @cached_property
    def _ports_by_value(self) -> _Index:
        return _Index(self.tables.ports.value)
