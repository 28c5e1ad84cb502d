"""A run's graphs as text: what `gradwalk show --graph` prints."""

from ...tracer import query
from ...tracer.plain import plain
from ...tracer.recording import Recording
from ...tracer.store import NONE, ScopeKind
from ..graph import Opened, View, draw, listing
from ..text.outline_text import place

_ALL_OPEN = Opened(depth=99)


def graphs_as_text(recording: Recording, view: View) -> dict[str, str]:
    """By title: core's graph for each shape of operator call, and one iteration of each loop that
    autograd differentiated. A run with neither is one graph."""
    graphs: dict[str, str] = {}
    seen: set[tuple[str, str, int]] = set()
    for row in query.scopes_of_kind(recording, ScopeKind.LOOP, ScopeKind.CONDITIONAL).tolist():
        scope, call = recording.scope(row), recording.operator_call(row)
        shape = call.graphs if call else NONE
        if (key := (scope.name, place(scope), shape)) in seen:
            continue
        seen.add(key)
        title = f"{scope.name} at {place(scope)}"
        if shape != NONE and (text := recording.run.graphs[shape].get(view)):
            again = f", from step {scope.first}" if title in graphs else ""
            graphs[title + again] = "\n".join(map(plain, text.rstrip().split("\n")))
        elif scope.kind == ScopeKind.CONDITIONAL:
            graphs.setdefault(title, _listing(recording, row, view))
        elif iterations := recording.iterations(row).tolist():
            chosen = _typical(recording, iterations)
            title += f", iteration {recording.scope(chosen).index}"
            graphs[title] = _listing(recording, chosen, view)
    return graphs or {"the run": _listing(recording, 0, view)}


def _typical(recording: Recording, iterations: list[int]) -> int:
    """The first iteration often starts from a constant, so the second has more of a backward."""
    order = iterations[1:] + iterations[:1]
    return next((row for row in order if query.passes_through(recording, row)), iterations[0])


def _listing(recording: Recording, scope: int, view: View) -> str:
    return listing(draw(recording, scope, view, opened=_ALL_OPEN))
