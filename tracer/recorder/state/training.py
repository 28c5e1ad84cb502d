"""Counts training steps, sums each up, and applies `passes` and `stop_on`.

A training step begins with the next iteration of a loop around the last backward pass. Where the
next pass comes first, it began with the first differentiable operator since the last update.
"""

import math
import operator
from array import array
from collections.abc import Sequence
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from ...store import NONE, Column, Event
from ...torch_private import is_plain, unobserved, unwrapped
from ..journal.journal import DroppedSteps, Journal
from ..journal.scopes import ScopeStack
from ..options import Options, StopRun
from ..tensors.inputs import Inputs
from ..tensors.ledger import Ledger
from ..vault.vault import Vault
from .gate import Gate, unoverridden

_SUMMARY_BYTES = 64
_STILL_OPEN = 1 << 62


class Training:
    def __init__(
        self,
        options: Options,
        journal: Journal,
        vault: Vault,
        ledger: Ledger,
        inputs: Inputs,
        scopes: ScopeStack,
        gate: Gate,
    ) -> None:
        self._options, self._journal, self._vault = options, journal, vault
        self._ledger, self._inputs, self._scopes, self._gate = ledger, inputs, scopes, gate
        self.stops = options.stop_on is not None
        self.number = 0
        self.passes_done = 0
        self.updates_done = self._updates_before_pass = 0
        self.next_start = 0
        """Where the next training step will have begun; NONE while that is still to be seen."""
        self.scale: float | None = None
        """By which a GradScaler multiplied this step's loss. It expects gradients to overflow."""
        self.start = self._first_content = self._pass_end = 0
        self._gap_start = NONE
        self._numbers, self._scopes_of, self.starts = array("q"), array("q"), array("q")
        self._losses, self._norms, self._first_contents = array("d"), array("d"), array("q")
        self._stops, self._updates = array("q"), array("q")
        self._unsummed: list[tuple[int, list[int], float | None]] = []
        self.first_nonfinite: int | None = None
        """A row of the summaries."""

    @property
    def ended(self) -> bool:
        """Whether this training step's pass has run."""
        return self.passes_done > self.number

    @property
    def nbytes(self) -> int:
        return len(self._numbers) * _SUMMARY_BYTES

    def begin_run(self) -> None:
        if not self._wanted(0):
            self._pause(0)

    def begin_next(self, start: int) -> None:
        if self._numbers and self._numbers[-1] == self.number:
            self._stops[-1] = start
        self.number += 1
        self.start = self.next_start = start
        self._first_content = self._journal.contents.count if start == self._now else self._pass_end
        if self._gate.paused:
            return
        if not self._wanted(self.number):
            self._pause(start)
        elif self._gap_start != NONE:
            self._journal.add_gap(DroppedSteps(self._gap_start, start, "passes"))
            self._gap_start = NONE

    def before_pass(self) -> None:
        self._updates_before_pass = self.updates_done  # A hook may update during the pass.
        if self.ended:
            self.begin_next(self._now if self.next_start == NONE else self.next_start)

    def updated(self) -> None:
        self.updates_done += 1
        if self.ended:
            self.next_start = NONE

    @unoverridden
    def sum_up_pass(self, scope: int, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """`scope` is NONE outside `passes`."""
        scale = self.scale
        if scope != NONE:
            contents = [self._inputs.read(gradient).kept[0] for gradient in gradients]
            cells = [
                (self._unsummed, (len(self._numbers), contents, scale)),
                (self._numbers, self.number),
                (self._scopes_of, scope),
                (self.starts, self.start),
                (self._stops, _STILL_OPEN),
                (self._updates, self._updates_before_pass),
                (self._first_contents, self._first_content),
                (self._losses, _total(roots) / (scale or 1)),
                (self._norms, math.nan),
            ]
            # In one call, so that no signal's handler runs between two columns.
            list(starmap(operator.call, [(column.append, cell) for column, cell in cells]))
        if self.stops and not _all_finite([*roots, *(() if scale else gradients)]):
            self.after_pass()
            raise StopRun(self.number)

    def after_pass(self) -> None:
        self.passes_done, self.next_start, self.scale = self.number + 1, NONE, None
        self._pass_end = self._journal.contents.count
        if self._gate.paused and self._wanted(self.number + 1):
            self._ledger.forget()
            self._gate.pause(False)

    def sum_up(self) -> None:
        """Call when the vault has been flushed."""
        for row, contents, scale in self._unsummed:
            measured = [found for content in contents if (found := self._vault.statistics(content))]
            norms = [statistics.norm / (scale or 1) for statistics in measured]
            self._norms[row] = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
            finite = math.isfinite(self._losses[row]) and (
                scale is not None or math.isfinite(self._norms[row])
            )
            if self.first_nonfinite is None and not finite:
                self.first_nonfinite = row
        self._unsummed = []

    def contents_of(self, row: int) -> range:
        firsts = self._first_contents
        following = firsts[row + 1] if row + 1 < len(firsts) else self._first_content
        return range(firsts[row], following if following > firsts[row] else 1 << 62)

    def columns(self) -> dict[str, Column]:
        if self._gap_start != NONE and not self._gate.paused and self.next_start != NONE:
            self._journal.add_gap(DroppedSteps(self._gap_start, self.next_start, "passes"))
        names = ("number", "scope", "loss", "gradient_norm", "first", "stop", "updates")
        columns = (
            self._numbers, self._scopes_of, self._losses, self._norms, self.starts, self._stops,
            self._updates,
        )  # fmt: skip
        return {name: np.array(column) for name, column in zip(names, columns, strict=True)}

    @property
    def _now(self) -> int:
        return self._journal.steps.count

    def _wanted(self, number: int) -> bool:
        first, stop = self._options.passes or (0, None)
        return first <= number and (stop is None or number < stop)

    def _pause(self, start: int) -> None:
        self._scopes.add_event(Event.DROPPED)
        self._journal.add_gap(DroppedSteps(start, self._now, "passes"))
        self._gap_start = start
        self._vault.give_all_back()
        self._ledger.let_go()
        self._gate.pause(True)


def _readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    plain = [
        tensor for tensor in map(unwrapped, tensors) if is_plain(tensor) and not tensor.is_meta
    ]
    return [t for t in plain if t.layout in (torch.strided, torch.sparse_coo) and not t.is_nested]


def _total(roots: Sequence[Tensor]) -> float:
    with unobserved():
        sums = (
            t if t.numel() == 1 else t.cpu().to(torch.complex128).sum() for t in _readable(roots)
        )
        return sum(complex(total.item()).real for total in sums)


def _all_finite(tensors: Sequence[Tensor]) -> bool:
    with unobserved():
        elements = (t.coalesce().values() if t.is_sparse else t for t in _readable(tensors))
        return all(tensor.isfinite().all() for tensor in elements)
