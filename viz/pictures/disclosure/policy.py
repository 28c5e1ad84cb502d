"""What an export may show of a run. Pictures are handed on, so they get their words from here."""

import re
from dataclasses import replace

from ....tracer import query
from ....tracer.analysis import Finding
from ....tracer.recording import Recording
from ....tracer.store import NONE, StepFlag
from ..choosing.finding_index import FindingIndex
from .paths import short_names, without_paths
from .statements import only_statements

SOURCES = ("operators", "full")
_STRING_KEY = re.compile(r"""\[b?(['"])(.*?)\1\]""")


class Disclosure:
    def __init__(self, recording: Recording, source: str = "operators") -> None:
        self.is_full = source == "full"
        self._original, self._names = recording, short_names(recording.run.sources)
        self._operators, self._callers = query.operator_sites(recording)
        self._lines: dict[str, dict[int, str]] = {}
        self._keys: dict[str, str] = {}
        self.recording = query.renamed(recording, self._clean_name)
        files = "|".join(map(re.escape, self._names))
        self._places = re.compile(rf"(?<![\w/.-])(?:{files})(?=:\d)")
        self.findings = [self._clean_finding(finding) for finding in self.recording.findings()]
        self.flagged = FindingIndex(self.recording, self.findings)

    def file_name(self, file: str) -> str:
        return self._names.get(file) or without_paths(file)

    def text(self, text: str) -> str:
        """A message, with short names for the user's files and no other absolute path."""
        return without_paths(self._places.sub(lambda file: self.file_name(file[0]), text))

    def lines(self, file: str) -> dict[int, str]:
        """The lines that may be shown, by number."""
        if file not in self._lines:
            lines = query.source_lines(self._original, file)
            sites = {site for site in self._operators | self._callers if site.file == file}
            # The statement around a lambda only defined it.
            own = {site for site in sites & self._operators if site.function != "<lambda>"}
            self._lines[file] = (
                dict(enumerate(lines, 1)) if self.is_full else only_statements(lines, own, sites)
            )
        return self._lines[file]

    def _clean_name(self, name: str) -> str:
        """A name may hold a key that was computed, as `losses[user]` does. It is shown only if
        a shown statement spells it out, and is numbered otherwise."""

        def shown(key: re.Match[str]) -> str:
            if key[0] not in self._keys:
                code = (line for file in self._names for line in self.lines(file).values())
                spelled = any(f"{q}{key[2]}{q}" in line for line in code for q in "'\"")
                self._keys[key[0]] = key[0] if spelled else f"[#{len(self._keys) + 1}]"
            return self._keys[key[0]]

        return without_paths(name) if self.is_full else _STRING_KEY.sub(shown, without_paths(name))

    def _is_pytorchs_error(self, step: int) -> bool:
        recording = self._original
        is_runtime = recording.run.ending.error_type == "RuntimeError"
        raisers = StepFlag.FAILED | StepFlag.BACKWARD if is_runtime else StepFlag.FAILED
        return step != NONE and recording.has(step, raisers)

    def _clean_finding(self, finding: Finding) -> Finding:
        # The message of any other error may quote whatever the script had at hand, such as a URL.
        is_scripts = finding.kind == "exception" and not self._is_pytorchs_error(finding.step)
        if not self.is_full and finding.kind == "unverified":
            finding = replace(finding, message="this call was not verified", evidence=())
        elif not self.is_full and is_scripts:
            finding = replace(finding, message=self._original.run.ending.error_type, evidence=())
        return replace(
            finding,
            text="",
            message=self.text(finding.message),
            remedy=self.text(finding.remedy),
            evidence=tuple((self.text(label), self.text(text)) for label, text in finding.evidence),
        )
