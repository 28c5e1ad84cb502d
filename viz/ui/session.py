"""All that the user has done with one recording. The panes only show it."""

from ...tracer.analysis import ChainLink, Finding
from ...tracer.recording import Recording
from ...tracer.store import NONE, Site
from ..cursor import Breakpoints, Cursor, Position, Stuck
from ..cursor.search import Catalogue
from .probes.faults import Faults


class Session:
    def __init__(self, recording: Recording) -> None:
        self.breakpoints = Breakpoints()
        self.predicting = False
        """A tour has asked for a number, so the panes keep back what is still to come."""
        self.open(recording, 0)

    def open(self, recording: Recording, step: int) -> None:
        """Starts on a recording. Breakpoints stay."""
        self.recording = recording
        self.cursor = Cursor(recording, step)
        self.catalogue = Catalogue(recording)
        self.findings: list[Finding] | None = None
        """None until the analysis has run."""
        self.faults = Faults()
        self.chain: list[ChainLink] = []
        """The latest answer to "why"."""
        self.link = NONE
        self._linked: Position | None = None
        self.frame = 0
        """Which of the step's frames the source shows; 0 is the innermost."""

    @property
    def site(self) -> Site | None:
        stack = self.cursor.step.stack
        return stack[min(self.frame, len(stack) - 1)] if stack else None

    @property
    def problems(self) -> list[Finding]:
        """The findings that are more than notes."""
        return [finding for finding in self.findings or () if finding.severity != "note"]

    @property
    def finding_here(self) -> Finding | None:
        step = self.cursor.step.id
        return next((finding for finding in self.problems if finding.step == step), None)

    @property
    def blamed_frame(self) -> int:
        """The frame that the finding here names. A loop's first step may lie inside its body."""
        finding, frames = self.finding_here, enumerate(self.cursor.step.stack)
        blamed = finding and (finding.file, finding.line)
        return next((frame for frame, site in frames if (site.file, site.line) == blamed), 0)

    def selected_value(self) -> int:
        if self.cursor.value == NONE:
            raise Stuck("This step has no tensor.")
        return self.cursor.value

    @property
    def on_chain(self) -> bool:
        return self.link != NONE and self._linked == self.cursor.position

    def follow_link(self, index: int) -> None:
        """A value from outside the recording is shown at the step that reads it."""
        steps = [link.step for link in self.chain[: index + 1] if link.step != NONE]
        position = Position(steps[-1] if steps else self.cursor.step.id, self.chain[index].value)
        self.cursor.jump(position)
        self.link, self.frame, self._linked = index, 0, position
