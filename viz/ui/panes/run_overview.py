"""The run at a glance: how it ended, its loops and passes, and what it said."""

from ....tracer import query
from ....tracer.plain import count
from ....tracer.recording import Recording
from ....tracer.store import ScopeKind
from ...cursor import Position
from ...text.words import number
from ..widgets.lines import fit, wrap
from ..widgets.pane import Listing, ListRow, notice
from .labels import run_title, scope_label, site_label, summary

_MOST_PLACES = 50
_LISTED = (ScopeKind.LOOP, ScopeKind.CONDITIONAL, ScopeKind.FUNCTION, ScopeKind.PASS)


class OverviewPane(Listing):
    HINTS = (("⏎", "go"),)

    def build(self, width: int) -> list[ListRow]:
        recording, places = self.session.recording, self.load(_places)
        rows = [ListRow(((f" {run_title(recording)}  ", "bold"), (summary(recording), "")))]
        if len(trainings := query.training_steps(recording)) > 1:
            rows.append(notice(f"loss {number(trainings[0].loss)} → {number(trainings[-1].loss)}"))
        rows += [notice("Reading…")] if places is None else places
        for text in recording.run.notices:
            rows += map(ListRow, wrap(text, width, "muted", (" · ", "muted")))
        return rows


def _places(recording: Recording) -> list[ListRow]:
    """One row for each loop, conditional, custom Function and backward call in the source."""
    listed = []
    for row, runs in query.runs_by_site(recording, *_LISTED)[:_MOST_PLACES]:
        scope, call = recording.scope(row), recording.operator_call(row)
        steps = sum(stop - first for first, stop in query.forward_ranges(recording, row))
        facts = [
            count(query.trip_count(recording, row), "iteration")
            if scope.kind == ScopeKind.LOOP
            else "",
            count(steps, "step"),
            f"ran {runs:,} times" if runs > 1 else "",
            f"differentiated by {call.differentiated_by}" if call else "",
        ]
        line = (
            (f" ▸ {fit(scope_label(recording, row), 22)}", "name"),
            (", ".join(filter(None, facts)), ""),
            (f"  {site_label(scope.site)}", "muted"),
        )
        listed.append(ListRow(line, Position(min(scope.first, len(recording) - 1))))
    return listed
