"""What an export may show of a run. Pictures are handed on, so they get their words from here."""

import re
from dataclasses import replace

from ....tracer import query
from ....tracer.analysis import Finding
from ....tracer.query import source_lines
from ....tracer.recording import Recording
from .paths import short_names, without_paths
from .statements import only_statements

SOURCES = ("operators", "full")


class Disclosure:
    def __init__(self, recording: Recording, source: str = "operators") -> None:
        self.is_full = source == "full"
        # A name can hold a path, as `losses["/data/a.wav"]` does.
        self.recording = query.renamed(recording, without_paths)
        self._names = short_names(recording.run.sources)
        files = "|".join(map(re.escape, self._names))
        self._places = re.compile(rf"(?<![\w/.-])(?:{files})(?=:\d)")
        self.findings = [self._clean_finding(finding) for finding in self.recording.findings()]
        self._operators, self._callers = query.operator_sites(recording)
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
            sites = {site for site in self._operators | self._callers if site.file == file}
            # The statement around a lambda only defined it.
            own = {site for site in sites & self._operators if site.function != "<lambda>"}
            self._lines[file] = (
                dict(enumerate(lines, 1)) if self.is_full else only_statements(lines, own, sites)
            )
        return self._lines[file]

    def _clean_finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.text(finding.message),
            remedy=self.text(finding.remedy),
            evidence=tuple((self.text(label), self.text(text)) for label, text in finding.evidence),
        )
