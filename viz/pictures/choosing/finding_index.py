"""Which findings belong on which picture."""

from collections import defaultdict
from pathlib import PurePath

from ....tracer import query
from ....tracer.analysis import Finding
from ....tracer.recording import Recording
from ....tracer.store import NONE


class FindingIndex:
    """The errors and warnings of a run, by the original rows of the scopes that they lie in."""

    def __init__(self, recording: Recording, findings: list[Finding]) -> None:
        self._recording = recording
        self._by_scope: dict[int, list[Finding]] = defaultdict(list)
        for finding in (finding for finding in findings if finding.severity != "note"):
            rows = [0]
            if finding.step != NONE:
                for step in {finding.step, query.forward_of(recording, finding.step)} - {NONE}:
                    rows += recording.path(recording.scope_of(step))
            for scope in {recording.scope(row).original for row in rows}:
                self._by_scope[scope].append(finding)

    def __contains__(self, scope: int) -> bool:
        return scope in self._by_scope

    def within(self, scope: int, pass_: int = NONE) -> list[Finding]:
        """Most important first. Given a pass, those that arose in another are left out."""
        findings = self._by_scope.get(scope, [])
        return [f for f in findings if pass_ == NONE or self.pass_of(f) in (NONE, pass_)]

    def pass_of(self, finding: Finding) -> int:
        if finding.step == NONE:
            return NONE
        return query.pass_of(self._recording, self._recording.scope_of(finding.step))


def place_of(finding: Finding) -> str:
    """`drag.py:12, iteration 2`."""
    parts = [f"{PurePath(finding.site.file).name}:{finding.site.line}"] if finding.site else []
    return ", ".join(parts + [f"iteration {within.iteration}" for within in finding.within])
