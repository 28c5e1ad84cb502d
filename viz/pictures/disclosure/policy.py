"""What an export may show of a run. Pictures are handed on, so they get their words from here."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ....tracer.analysis import Finding
from ....tracer.query import source_lines
from ....tracer.recording import Recording
from ....tracer.store import NONE, Event, Site, decode_stack
from .paths import short_names, without_paths
from .statements import only_statements

SOURCES = ("operators", "full")


class Disclosure:
    def __init__(self, recording: Recording, source: str = "operators") -> None:
        self.is_full = source == "full"
        self.recording = _with_clean_names(recording)
        self._names = short_names(recording.run.sources)
        files = "|".join(map(re.escape, self._names))
        self._places = re.compile(rf"(?<![\w/.-])(?:{files})(?=:\d)")
        self.findings = [self._clean_finding(finding) for finding in self.recording.findings()]
        self._operators, self._callers = _sites(recording)
        self._lines: dict[str, dict[int, str]] = {}

    def file_name(self, file: str) -> str:
        return self._names.get(file) or without_paths(file)

    def text(self, text: str) -> str:
        """A message, with short names for the user's files and no other absolute path."""
        return without_paths(self._places.sub(lambda file: self.file_name(file[0]), text))

    def lines(self, file: str) -> dict[int, str]:
        """The lines that may be shown, by number."""
        if file not in self._lines:
            lines = source_lines(self.recording, file)
            self._lines[file] = (
                dict(enumerate(lines, 1))
                if self.is_full
                else only_statements(lines, self._operators[file], self._callers[file])
            )
        return self._lines[file]

    def _clean_finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.text(finding.message),
            remedy=self.text(finding.remedy),
            evidence=tuple((self.text(label), self.text(text)) for label, text in finding.evidence),
        )


def _with_clean_names(recording: Recording) -> Recording:
    """A name can hold a path, as `losses['/data/a.wav']` does."""
    tables, texts = recording.tables, list(recording.texts)
    names = np.concatenate([tables.values.name, tables.ports.name, tables.scopes.name])
    for name in np.unique(names[names != NONE]).tolist():
        texts[name] = without_paths(texts[name])
    if texts == recording.texts:
        return recording
    return Recording(tables, texts, recording.blobs, recording.run)


def _sites(recording: Recording) -> tuple[dict[str, set[Site]], dict[str, set[Site]]]:
    """By file: the places that called an operator themselves, and those that led to one."""
    steps, scopes = recording.tables.steps, recording.tables.scopes
    ops = np.unique(steps.op).tolist()
    events = [op for op in ops if recording.text(op) in (Event.RAISE, Event.DROPPED)]
    is_operator = ~np.isin(steps.op, events)
    so_far = np.concatenate([[0], is_operator.cumsum()])
    operators, callers = defaultdict(set), defaultdict(set)
    for stack in np.unique(steps.stack[is_operator]).tolist():
        for depth, site in enumerate(decode_stack(recording.text(stack))):
            # The statement around a lambda only defined it.
            is_own = depth == 0 and site.function != "<lambda>"
            (operators if is_own else callers)[site.file].add(site)
    # A backward step has its forward's stack, so only the pass knows the line that began it.
    for stack in np.unique(scopes.stack[so_far[scopes.stop] > so_far[scopes.first]]).tolist():
        for site in decode_stack(recording.text(stack)):
            callers[site.file].add(site)
    return operators, callers
