"""The tables of a recording while they grow. `TableAssembly` renumbers their ids at the end."""

from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from ...store.tables import Column, Contents, Ports, Role, Scopes, Values
from .log import Log, Page, among, joined
from .steps import StepLog

_TEXT_OVERHEAD = 300
"""Bytes of Python objects for a text, with its entries in the caches."""


class Texts(dict[str, int]):
    """The pool of strings: `texts[text]` is its id."""

    def __init__(self) -> None:
        super().__init__()
        self._count = 0
        self.nbytes = 0

    def __missing__(self, text: str) -> int:
        id_, self._count = self._count, self._count + 1
        self[text] = id_
        self.nbytes += len(text) + _TEXT_OVERHEAD
        return id_

    def discard(self, ids: set[int]) -> None:
        for text in [text for text, id_ in self.items() if id_ in ids]:
            del self[text]
            self.nbytes -= len(text) + _TEXT_OVERHEAD


class DroppedSteps(NamedTuple):
    """Steps that were dropped. The first stays, to become the `Event.DROPPED`."""

    first: int
    stop: int
    reason: str


class Journal:
    def __init__(self) -> None:
        self.steps = StepLog()
        self.operands = self.steps.operands
        self.values = Log(Values)
        self.contents = Log(Contents)
        self.scopes = Log(Scopes)
        self.ports = Log(Ports)
        self.texts = Texts()
        self.gaps: list[DroppedSteps] = []
        self.due = 0
        """The step at which the recorder next tidies up."""
        self.tidy: Callable[[], None] = self.flush

    @property
    def logs(self) -> tuple[Log, ...]:
        return self.steps, self.operands, self.values, self.contents, self.scopes, self.ports

    @property
    def nbytes(self) -> int:
        return sum(log.nbytes for log in self.logs) + self.texts.nbytes

    def flush(self) -> None:
        for log in self.logs:
            log.flush()

    def add_gap(self, new: DroppedSteps) -> None:
        merged: list[DroppedSteps] = []
        for gap in sorted([*self.gaps, new]):
            last = merged[-1] if merged else None
            if last and (gap.first < last.stop or (gap.first, gap.reason) == last[1:]):
                merged[-1] = last._replace(stop=max(last.stop, gap.stop))
            else:
                merged.append(gap)
        self.gaps = merged

    def in_gap(self, first: Column, stop: Column | None = None) -> Column:
        """Which steps, or which ranges of steps, lie inside a gap."""
        first = first.astype(np.int64)
        inside = np.zeros(len(first), bool)
        for gap in self.gaps:
            ends_inside = first < gap.stop if stop is None else stop <= gap.stop
            inside |= (first >= gap.first) & ends_inside
        return inside

    def drop_gaps(self, texts_in_use: Set[int] = frozenset()) -> None:
        """Removes the rows of every gap, and those that only they referred to. Flush first."""
        texts_before = self._changing_texts()
        markers = np.array([gap.first for gap in self.gaps], np.int64)
        self.steps.keep(lambda page: ~self.in_gap(page.ids) | among(page.ids, markers))
        self.operands.keep(lambda page: ~self.in_gap(page.columns["step"]))
        self.scopes.keep(self._outlasts_gaps)
        scopes = self.scopes.ids()
        self.ports.keep(lambda page: among(page.columns["scope"], scopes))
        # Names hang on the row of a loop, which outlasts its gaps. Drop those of dropped values.
        read = self.operands.distinct("value")
        self.ports.keep(
            lambda p: (p.columns["role"] != Role.NAMED) | among(p.columns["value"], read)
        )
        in_ports = self.ports.distinct("value"), self.ports.distinct("primal")
        values = np.unique(joined((read, *in_ports)))
        self.values.keep(lambda page: among(page.ids, values))
        contents = self.values.distinct("content")
        self.contents.keep(lambda page: among(page.ids, contents))
        self.texts.discard(texts_before - self._changing_texts() - texts_in_use)

    def _outlasts_gaps(self, page: Page) -> Column:
        first, stop = page.columns["first"], page.columns["stop"].astype(np.int64)
        return (stop < 0) | (page.ids == 0) | ~self.in_gap(first, stop)

    def _changing_texts(self) -> set[int]:
        """These can be new in every training step: a learning rate, a shape, a stack."""
        columns = (self.steps, "arguments"), (self.steps, "stack"), (self.scopes, "stack")
        return {
            id_
            for log, name in (*columns, (self.contents, "type"))
            for id_ in log.distinct(name).tolist()
        }
