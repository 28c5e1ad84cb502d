"""Turns a journal into a recording's tables: serial numbers become row numbers."""

import json
from typing import Any

import numpy as np

from ...store.tables import NONE, Column, Event, ScopeKind, Table, Tables, TrainingSteps
from .journal import DroppedSteps, Journal
from .log import Log, among, trim_heap


class TableAssembly:
    """Empties the journal page by page, so that the run is never held twice."""

    def __init__(self, journal: Journal, blobs: list[int]) -> None:
        self._journal = journal
        journal.flush()
        if journal.gaps:
            journal.drop_gaps()
        for gap in journal.gaps:
            self._mark(gap)
        self._ids = {
            "steps": journal.steps.ids(),
            "values": journal.values.ids(),
            "contents": journal.contents.ids(),
            "scopes": journal.scopes.ids(),
            "texts": np.array(list(journal.texts.values()), np.int64),
            "blobs": np.array(blobs, np.int64),
        }
        self.texts = list(journal.texts)

    def step(self, serial: int) -> int:
        return int(self._renumbered(self._key(serial), "steps")[0])

    def bound(self, serial: int) -> int:
        """How many of the steps that stay come before this one."""
        return int(self._ids["steps"].searchsorted(self._key(serial))[0])

    def tables(self, training: dict[str, Column]) -> Tables:
        journal, ids = self._journal, self._ids
        # A view can outlive the record of a write to it.
        for log in (journal.operands, journal.ports):
            log.keep(lambda page: among(page.columns["value"], ids["values"]))
        journal.ports.keep(lambda page: among(page.columns["scope"], ids["scopes"]))
        summaries = {
            name: self._renumbered(training[name], to).astype(dtype)
            for name, dtype, to in TrainingSteps.columns()
        }
        steps, operands, values, contents, scopes, ports = map(self._table, journal.logs)
        _sort_by(ports, ports.scope)
        orphans = np.flatnonzero(scopes.original == NONE)
        scopes.original[orphans] = orphans
        loops = np.flatnonzero(scopes.kind == ScopeKind.LOOP)
        scopes.index[loops] = scopes.index[scopes.original[loops]]
        return Tables(steps, operands, values, contents, scopes, ports, TrainingSteps(**summaries))

    def _key(self, serial: int) -> Column:
        # A key of a wider dtype would make NumPy convert all the ids.
        return np.array([serial], np.int32 if serial < 1 << 31 else np.int64)

    def _mark(self, gap: DroppedSteps) -> None:
        """Makes the gap's first step say what is missing, in the deepest scope around it all."""
        journal, around = self._journal, 0
        for page in journal.scopes.pages:
            first, stop = (page.columns[name].astype(np.int64) for name in ("first", "stop"))
            covers = (first <= gap.first) & (stop >= gap.stop)
            around = int(page.ids[covers][-1]) if covers.any() else around
            if not ((first < gap.stop) & (stop > gap.first) & ~covers).any():
                continue
            starts_inside = ~covers & (first >= gap.first) & (first < gap.stop)
            stops_inside = ~covers & (stop > gap.first) & (stop <= gap.stop)
            page.columns["first"] = np.where(starts_inside, gap.stop, first)
            page.columns["stop"] = np.where(stops_inside, gap.first, stop)
        steps = gap.stop - gap.first if gap.reason == "memory" else None
        arguments = journal.texts[json.dumps({"reason": gap.reason, "steps": steps})]
        cells = {"op": journal.texts[Event.DROPPED], "arguments": arguments, "scope": around}
        for column, value in {**cells, "stack": NONE, "origin": NONE, "flags": 0}.items():
            journal.steps.set(gap.first, column, value)

    def _table(self, log: Log) -> Any:
        specs, stop = log.table.columns(), sum(map(len, log.pages))
        columns = {spec.name: np.empty(stop, spec.dtype) for spec in specs}
        between_trims = max(len(log.pages) // 8, 32)
        while log.pages:
            page = log.pages.pop()
            for name, _, refers in specs:
                column = self._renumbered(page.columns[name], refers)
                columns[name][stop - len(page) : stop] = column
            stop -= len(page)
            if len(log.pages) % between_trims == between_trims - 1:
                trim_heap()
        return log.table(**columns)

    def _renumbered(self, column: Column, table: str | None) -> Column:
        if not table:
            return column
        if table == "bounds":
            return self._ids["steps"].searchsorted(column)
        ids = self._ids[table]
        if len(ids) and ids[-1] == len(ids) - 1:
            rows = np.where(column.astype(np.int64) < len(ids), column, NONE)
        else:
            rows = np.where(among(column, ids), ids.searchsorted(column), NONE)
        if table == "steps" and self._journal.gaps:
            rows[self._journal.in_gap(column)] = NONE
        return rows


def _sort_by(table: Table, key: Column) -> None:
    order = np.argsort(key, kind="stable")
    for column in table.columns():
        setattr(table, column.name, getattr(table, column.name)[order])
