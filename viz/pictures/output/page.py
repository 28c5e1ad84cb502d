"""One HTML page that holds the pictures, the timeline, the source and the findings."""

import html
import json
import math
from itertools import groupby
from pathlib import Path
from string import Template
from typing import Any

from ....tracer import query
from ....tracer.analysis import Finding
from ....tracer.plain import count, plain
from ....tracer.recording import Recording
from ....tracer.store import NONE, ScopeKind
from ...text.outline import curve_source
from ...text.words import number
from ..choosing.finding_index import place_of
from ..disclosure.policy import Disclosure
from ..figures.graph import GraphFigure
from ..parts.chart import Trend, carry_series, sampled, training_series
from ..parts.heading import run_name
from ..theme import Theme
from .encoder import Painted


def page(shown: Disclosure, pictures: list[Painted], theme: Theme, notes: list[str]) -> str:
    recording = shown.recording
    entries = [_picture(recording, one) for one in pictures]
    findings = [_finding(shown, finding, pictures) for finding in shown.findings]
    wanted = {file for entry in entries for file, _, _ in entry["lines"]}
    wanted |= {finding["site"][0] for finding in findings if finding["site"]}
    data = {
        "summary": _summary(recording),
        "notes": [plain(shown.text(note)) for note in (*notes, *recording.run.notices)],
        "pictures": entries,
        "timelines": {
            loop: _timeline(recording, loop) for loop in {e["loop"] for e in entries} - {NONE}
        },
        "findings": findings,
        # Only the files that the page refers to: it is made to be handed on.
        "sources": {
            shown.file_name(file): _rows(shown, file)
            for file in recording.run.sources
            if shown.file_name(file) in wanted
        },
    }
    colors = {
        "paper": theme.paper, "text": theme.text, "muted": theme.muted, "rule": theme.rule,
        "panel": theme.forward.fill, "accent": theme.gradient.line, "tint": theme.gradient.fill,
        "fault": theme.fault.line, "fault-tint": theme.fault.fill,
        **{f"series-{index}": color for index, color in enumerate(theme.series)},
    }  # fmt: skip
    return Template(_asset("page.html")).substitute(
        title=html.escape(plain(run_name(recording))),
        scheme=theme.name,
        colors=" ".join(f"--{name}: {color};" for name, color in colors.items()),
        style=_asset("page.css"),
        script=_asset("page.js"),
        # With no `<` left, no text of the user's can end the element that holds it.
        data=json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _summary(recording: Recording) -> str:
    ending = recording.run.ending
    how = f"raised {ending.error_type}" if ending.kind == "raised" else ending.kind
    return plain(f"{count(len(recording), 'step')} · {how} · torch {recording.run.torch_version}")


def _rows(shown: Disclosure, file: str) -> list[tuple[int, int, str | None]]:
    """The first and last line of each row, and its text: None for a run that is left out."""
    rows: list[tuple[int, int, str | None]] = []
    lines = shown.lines(file)
    numbers = range(1, len(query.source_lines(shown.recording, file)) + 1)
    for is_shown, (*run,) in groupby(numbers, lines.__contains__):
        if is_shown:
            rows += [(number, number, plain(lines[number].expandtabs(4))) for number in run]
        else:
            rows.append((run[0], run[-1], None))
    return rows


def _picture(recording: Recording, one: Painted) -> dict[str, Any]:
    scope = recording.scope(one.picture.scope)
    is_iteration = scope.kind == ScopeKind.ITERATION
    loop = recording.scope(scope.parent).original if is_iteration else scope.id
    is_first = one.picture.pass_ in (NONE, *query.passes_through(recording, scope.id)[:1])
    has_timeline = recording.kind(loop) == ScopeKind.LOOP and is_first
    code = one.figure.code if isinstance(one.figure, GraphFigure) else []
    return {
        "folder": " › ".join(one.picture.path.parent.parts) or "the run",
        "view": one.picture.view,
        "iteration": scope.index if is_iteration else None,
        "loop": loop if has_timeline else NONE,
        "lines": [(line.file, line.number, line.faulty) for line in code],
        "svg": one.svg,
    }


def _timeline(recording: Recording, loop: int) -> list[dict[str, Any]]:
    """JSON has no NaN or inf, so those norms are given as text."""
    series = carry_series(recording, loop)
    source = curve_source(recording, loop) if series else ""
    return [
        {
            "name": plain(f"{name} {source}".strip()),
            "trips": len(norms),
            "points": [
                (iteration, norm if math.isfinite(norm) else number(norm))
                for iteration, norm in sampled(norms)
                if norm is not None
            ],
        }
        for name, norms, _ in series or _by_iteration(recording, loop)
    ]


def _by_iteration(recording: Recording, loop: int) -> list[Trend]:
    """The training steps of a loop in which each iteration is one."""
    series = training_series(recording, loop)
    return [one for one in series if len(one.norms) == query.trip_count(recording, loop)]


def _finding(shown: Disclosure, finding: Finding, pictures: list[Painted]) -> dict[str, Any]:
    def fit(index: int) -> tuple[bool, bool, int]:
        picture = pictures[index].picture
        is_there = finding in shown.flagged.within(picture.scope, picture.pass_)
        wanted = "overview" if finding.kind in ("vanishing", "exploding") else finding.phase
        is_graph = picture.view == wanted or (picture.view == "backward" and wanted == "forward")
        return is_there, is_there and is_graph, picture.scope

    best = max(range(len(pictures)), key=fit, default=None)
    return {
        "severity": finding.severity,
        "kind": finding.kind,
        "message": plain(finding.message),
        "place": plain(place_of(finding)),
        "remedy": plain(finding.remedy),
        "evidence": [(plain(label), plain(text)) for label, text in finding.evidence],
        "site": finding.site and (shown.file_name(finding.site.file), finding.site.line),
        "picture": best if best is not None and fit(best)[0] else None,
    }
