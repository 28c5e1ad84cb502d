"""The run at a glance: how it ended, its loops and passes, and what it said."""

from functools import partial

import numpy as np

from ....tracer.plain import count
from ....tracer.recording import Recording
from ....tracer.store import ScopeFlag, ScopeKind
from ...cursor import Position
from ...text.words import number
from ..labels import run_title, scope_label, site_label
from ..widgets.lines import fit, wrap
from ..widgets.pane import Listing, Row, notice

_MOST_PLACES = 50
_LISTED = (ScopeKind.LOOP, ScopeKind.CONDITIONAL, ScopeKind.FUNCTION, ScopeKind.PASS)


class OverviewPane(Listing):
    HINTS = (("⏎", "go"),)

    _places: list[Row] | None = None

    def follow(self) -> None:
        self.redraw_for(self.session.recording)

    def build(self, width: int) -> list[Row]:
        recording = self.session.recording
        self.load(
            None, partial(_places, recording), partial(setattr, self, "_places"), self.small_run
        )
        rows = [Row(((f" {run_title(recording)}  ", "bold"), (summary(recording), "")))]
        losses = recording.tables.training_steps.loss
        if len(losses) > 1:
            rows.append(notice(f"loss {number(losses[0])} → {number(losses[-1])}"))
        rows += [notice("Reading…")] if self._places is None else self._places
        for text in recording.run.notices:
            rows += map(Row, wrap(text, width, "muted", (" · ", "muted")))
        return rows


def summary(recording: Recording) -> str:
    ending = recording.run.ending
    endings = {
        "raised": f"raised {ending.error_type}",
        "exited": f"exited with status {ending.exit_code}",
        "interrupted": "was interrupted",
        "stopped": "was stopped at a NaN or inf",
    }
    trained = len(recording.tables.training_steps)
    parts = [count(len(recording), "step"), count(trained, "training step") * (trained > 1)]
    return ", ".join(filter(None, [*parts, endings.get(ending.kind, "ran to its end")]))


def _places(recording: Recording) -> list[Row]:
    """One row for each loop, conditional, custom Function and backward call in the source."""
    scopes = recording.tables.scopes
    forward = (scopes.flags & ScopeFlag.BACKWARD.value == 0) | (scopes.kind == ScopeKind.PASS)
    own = scopes.original == np.arange(len(scopes))
    rows = np.flatnonzero(np.isin(scopes.kind, _LISTED) & forward & own)
    keys = scopes.stack[rows].astype(np.int64) << 32 | scopes.name[rows] + 1
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    listed = []
    for row, runs in sorted(zip(rows[firsts].tolist(), counts.tolist(), strict=True))[
        :_MOST_PLACES
    ]:
        scope, call = recording.scope(row), recording.operator_call(row)
        facts = [
            count(scope.index, "iteration") if scope.kind == ScopeKind.LOOP else "",
            count(scope.stop - scope.first, "step"),
            f"ran {runs:,} times" if runs > 1 else "",
            f"differentiated by {call.differentiated_by}" if call else "",
        ]
        line = (
            (f" ▸ {fit(scope_label(recording, row), 22)}", "name"),
            (", ".join(filter(None, facts)), ""),
            (f"  {site_label(scope.site)}", "muted"),
        )
        listed.append(Row(line, Position(min(scope.first, len(recording) - 1))))
    return listed
