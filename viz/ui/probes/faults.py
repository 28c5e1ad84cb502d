"""Which steps hold a NaN, an inf or a finding, for marking any range of steps at a glance."""

from dataclasses import dataclass, field

import numpy as np

from ....tracer.analysis import Finding, check
from ....tracer.recording import Recording
from ....tracer.store import NONE, Column, Event, OperandFlag
from ...cursor.scanning import has_text


def _no_steps() -> Column:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Faults:
    """Each column is a sorted list of steps."""

    errors: Column = field(default_factory=_no_steps)
    nans: Column = field(default_factory=_no_steps)
    infs: Column = field(default_factory=_no_steps)

    def mark(self, first: int, stop: int) -> tuple[str, str]:
        """What to write beside the steps first..stop-1, and in which ink."""
        number = "NaN" if _any_in(self.nans, first, stop) else ""
        number = number or ("inf" if _any_in(self.infs, first, stop) else "")
        if _any_in(self.errors, first, stop):
            return f"✗ {number}".strip(), "fault"
        return number, "accent"


def analyse(recording: Recording) -> tuple[list[Finding], Faults]:
    findings = check(recording)
    tables = recording.tables
    made = tables.operands.flags & OperandFlag.OUTPUT.value != 0
    # A backward with no arithmetic has no outputs: it hands on what it reads.
    made |= has_text(recording, tables.steps.op, Event.PASS_ON.__eq__)[tables.operands.step]
    steps = tables.operands.step[made].astype(np.int64)
    contents = tables.values.content[tables.operands.value[made]]
    blamed = {finding.step for finding in findings if finding.severity == "error"}
    errors = sorted((blamed | {recording.run.ending.step}) - {NONE})
    nans, infs = tables.contents.nans[contents] > 0, tables.contents.infs[contents] > 0
    return findings, Faults(np.array(errors, np.int64), steps[nans], steps[infs])


def _any_in(steps: Column, first: int, stop: int) -> bool:
    return bool(len(steps) and steps.searchsorted(first) < steps.searchsorted(stop))
