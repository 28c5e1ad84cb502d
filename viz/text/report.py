"""Findings as text that reads like a compiler's errors, and as JSON."""

import textwrap
from collections import Counter
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from ...tracer.analysis import Finding, Link
from ...tracer.analysis.blame import describe
from ...tracer.recording import Recording
from ...tracer.store import NONE, ScopeKind, Site, StepFlag, Within
from .words import count, plain, source_lines

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MARGIN = "bold blue"
_CHAIN_HEAD, _CHAIN_TAIL = 2, 6


def report(
    recording: Recording, findings: list[Finding], opener: tuple[str, str], width: int = 100
) -> Text:
    """`opener` is the command that opens this run in the UI: its parts before and after `--at`."""
    blocks = [_Block(recording, finding, width).render(opener) for finding in findings]
    return Text("\n\n").join([*blocks, _summary(recording, findings)])


def _summary(recording: Recording, findings: list[Finding]) -> Text:
    counts = Counter(finding.severity for finding in findings)
    passes = int((recording.tables.scopes.kind == ScopeKind.PASS).sum())
    checked = f"{count(len(recording), 'step')}, " + (
        count(passes, "backward pass", "backward passes") if passes else "no backward pass"
    )
    told = ", ".join(count(counts[severity], severity) for severity in _COLOURS if counts[severity])
    if not counts["error"] and not counts["warning"]:
        undecided = any(finding.kind in ("undecided", "unverified") for finding in findings)
        verdict = "no fault found in what was checked" if undecided else "no fault found"
        told = f"{verdict}; {told}" if told else verdict
    return Text(f"{told} ({checked})", "bold")


class _Block:
    """One finding."""

    def __init__(self, recording: Recording, finding: Finding, width: int) -> None:
        self.recording, self.finding, self.width = recording, finding, width
        sites = [finding.site, *(place.site for place in finding.related)]
        self.gutter = " " * max(len(str(site.line)) if site else 1 for site in sites)
        self.lines: list[Text] = []

    def render(self, opener: tuple[str, str]) -> Text:
        finding = self.finding
        colour = _COLOURS[finding.severity]
        self._wrapped(
            Text(f"{finding.severity}[{finding.kind}]: ", colour), finding.message, "bold", 2
        )
        if finding.site:
            phase = ["in the backward"] if finding.phase == "backward" else []
            self._excerpt(
                finding.site, [*phase, *_iterations(finding.within, finding.site)], "^", "", colour
            )
        for place in finding.related:
            if place.site:
                self._excerpt(
                    place.site, _iterations(place.within, place.site), "-", place.label, _MARGIN
                )
        for label, text in finding.evidence:
            self._row(label, text)
        self._chain()
        if finding.remedy:
            self._row("help", finding.remedy)
        if finding.step != NONE:
            command = f"{opener[0]} --at {finding.step} {opener[1]}".rstrip()
            self.lines.append(self._label("open") + plain(command))
        return Text("\n").join(self.lines)

    def _label(self, label: str) -> Text:
        return Text.assemble(
            (f"{self.gutter} = ", _MARGIN), (f"{plain(label)}: " if label else "", "bold")
        )

    def _row(self, label: str, text: str) -> None:
        self._wrapped(self._label(label), text, "", len(self.gutter) + 5)

    def _wrapped(self, lead: Text, text: str, style: str, indent: int) -> None:
        first, *rest = textwrap.wrap(
            plain(text) or " ",
            self.width,
            initial_indent=" " * lead.cell_len,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [""]
        self.lines += [
            Text.assemble(lead, (first.lstrip(), style)),
            *(Text(line, style) for line in rest),
        ]

    def _excerpt(self, site: Site, around: list[str], mark: str, label: str, colour: str) -> None:
        where = ", ".join([f"{site.file}:{site.line}", *around])
        self.lines.append(Text.assemble((f"{self.gutter}--> ", _MARGIN), plain(where)))
        lines = source_lines(self.recording, site.file)
        if not 0 < site.line <= len(lines):
            if label:
                self._row("", label)
            return
        before, marked, after = _split(lines[site.line - 1], site)
        number = f"{site.line:>{len(self.gutter)}} | "
        self.lines.append(Text.assemble((number, _MARGIN), before + marked + after))
        marks = f"{' ' * cell_len(before)}{mark * max(cell_len(marked), 1)} {plain(label)}".rstrip()
        self.lines.append(Text.assemble((f"{self.gutter} | ", _MARGIN), (marks, colour)))

    def _chain(self) -> None:
        chain = self.finding.chain
        if len(chain) < 2:
            return
        shown = [link for link in chain[1:-1] if link.remark or self._computes(link)]
        shown = [chain[0], *shown, chain[-1]]
        hidden = len(shown) - _CHAIN_HEAD - _CHAIN_TAIL
        kept = shown if hidden <= 1 else shown[:_CHAIN_HEAD] + shown[-_CHAIN_TAIL:]
        rows = [self._link(link) for link in kept]
        widths = [max(cell_len(row[n]) for row in rows) for n in range(3)]
        padded = [
            "  ".join(
                cell + " " * (w - cell_len(cell)) for cell, w in zip(row, [*widths, 0], strict=True)
            ).rstrip()
            for row in rows
        ]
        if hidden > 1:
            padded.insert(_CHAIN_HEAD, f"… {hidden} more")
        self.lines.append(self._label("why") + "from the harm back to its cause")
        self.lines += [Text(f"{self.gutter}     {line}") for line in padded]

    def _computes(self, link: Link) -> bool:
        """A step that only moves the element, or adds it to other gradients, says little."""
        adds = self.recording.tables.steps.flags[link.step] & StepFlag.ACCUMULATES.value
        return bool(link.arithmetic) and not adds

    def _link(self, link: Link) -> list[str]:
        what, site = describe(self.recording, link.step) if link.step != NONE else ("", None)
        same_file = site and self.finding.site and site.file == self.finding.site.file
        where = (
            "" if site is None else f"line {site.line}" if same_file else f"{site.file}:{site.line}"
        )
        element = f"{list(link.element)} " if link.element else ""
        result = f"{link.arithmetic} = {link.number}" if link.arithmetic else link.number
        remark = f"  ← {link.remark}" if link.remark else ""
        step = f"step {link.step}" if link.step != NONE else ""
        return [plain(cell) for cell in (step, where, what, element + result + remark)]


def _iterations(within: tuple[Within, ...], site: Site) -> list[str]:
    return [
        f"iteration {w.iteration} of the loop at "
        + (f"line {w.line}" if w.file == site.file else f"{w.file}:{w.line}")
        for w in within
    ]


def _split(line: str, site: Site) -> tuple[str, str, str]:
    """A source line before, in and after the site's span. Columns count UTF-8 bytes."""
    data = line.encode(errors="replace")
    start = site.column if 0 <= site.column < len(data) else len(data) - len(data.lstrip())
    ends_here = site.end_line == site.line and site.end_column > start
    stop = site.end_column if ends_here else len(data.rstrip())
    parts = (data[:start], data[start:stop], data[stop:])
    before, marked, after = (plain(p.decode(errors="replace").replace("\t", "    ")) for p in parts)
    return before, marked, after


def as_json(findings: list[Finding]) -> dict[str, Any]:
    return {"findings": [_finding_json(finding) for finding in findings]}


def _finding_json(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "phase": finding.phase,
        "op": finding.op or None,
        **_place_json(finding.site, finding.step, finding.within),
        "message": finding.message,
        "remedy": finding.remedy,
        "evidence": [{"label": label, "text": text} for label, text in finding.evidence],
        "related": [
            {"label": place.label, **_place_json(place.site, place.step, place.within)}
            for place in finding.related
        ],
        "chain": [
            link._asdict() | {"step": link.step if link.step != NONE else None}
            for link in finding.chain
        ],
    }


def _place_json(site: Site | None, step: int, within: tuple[Within, ...]) -> dict[str, Any]:
    return {
        "file": site.file if site else None,
        "line": site.line if site else None,
        "step": step if step != NONE else None,
        "within": [iteration._asdict() for iteration in within],
    }
