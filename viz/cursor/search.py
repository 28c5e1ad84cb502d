"""Everything that a run can be searched for, listed once."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...tracer.query import source_lines
from ...tracer.query.names import short_op
from ...tracer.recording import Recording
from ...tracer.store import NONE, Column, ScopeKind, decode_stack
from .places import Line, Module, Operator, Place, Variable


class Entry(NamedTuple):
    kind: str
    name: str
    place: Place
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]


class Catalogue:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def search(self, query: str) -> list[Entry]:
        """The entries whose name holds the query: whole names first, then prefixes."""
        query = query.strip().lower()
        found = [entry for entry in self.entries if query in entry.name.lower()]
        return sorted(found, key=lambda entry: _rank(entry, query))

    @cached_property
    def entries(self) -> list[Entry]:
        tables = self._recording.tables
        operators: Counter[str] = Counter()
        for op, count in self._counts(tables.steps.op).items():
            operators[short_op(op)] += count
        called = np.isin(tables.scopes.kind, (ScopeKind.MODULE, ScopeKind.FUNCTION))
        modules = self._counts(tables.scopes.name[called]) | self._counts(
            tables.scopes.detail[called]
        )
        variables = self._counts(tables.values.name)
        return [
            *(Entry("variable", name, Variable(name), n) for name, n in sorted(variables.items())),
            *(Entry("operator", name, Operator(name), n) for name, n in sorted(operators.items())),
            *(Entry("module", name, Module(name), n) for name, n in sorted(modules.items())),
            *self._lines(),
        ]

    def _lines(self) -> list[Entry]:
        counts: Counter[tuple[str, int]] = Counter()
        for stack, count in self._counts(self._recording.tables.steps.stack).items():
            counts.update({(site.file, site.line): count for site in decode_stack(stack)})
        entries = []
        for (file, line), count in sorted(counts.items()):
            code = "".join(source_lines(self._recording, file)[line - 1 : line]).strip()
            entries.append(Entry("line", f"{Line(file, line)}  {code}", Line(file, line), count))
        return entries

    def _counts(self, ids: Column) -> Counter[str]:
        distinct, counts = np.unique(ids[ids != NONE], return_counts=True)
        texts = map(self._recording.text, distinct.tolist())
        return Counter({t: n for t, n in zip(texts, counts.tolist(), strict=True) if t})


def _rank(entry: Entry, query: str) -> tuple[bool, bool]:
    name = entry.name.lower()
    exact = name == query or (isinstance(entry.place, Line) and query == str(entry.place.line))
    return not exact, not name.startswith(query)
