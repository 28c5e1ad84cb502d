"""What is wrong with the run, and the chain of causes behind a value."""

from ....tracer.analysis import Finding
from ....tracer.recording import NONE
from ....tracer.recording.names import value_name
from ...cursor import Position
from ..labels import SEVERITY_MARKS, place_label, scope_label, site_label, step_label
from ..widgets.lines import Line, fit, wrap
from ..widgets.pane import Changed, Listing, Row, Rows, notice

_INDENT = ("   ", "")


class FindingsPane(Listing):
    HINTS = (("⏎", "go"), ("!", "next finding"))

    _detailed: Finding | None = None

    def follow(self) -> None:
        finding = self.session.finding_here
        self._detailed = finding or self._detailed
        self.redraw_for((self.session.findings, self._detailed))

    def build(self, width: int) -> list[Row]:
        findings = self.session.findings
        if not findings:
            return [notice("Checking the run…" if findings is None else "Nothing wrong was found.")]
        detailed = self._detailed if self._detailed in findings else findings[0]
        rows = []
        for finding in findings:
            target = Position(finding.step) if finding.step != NONE else None
            mark, ink = SEVERITY_MARKS[finding.severity]
            if finding is not detailed:
                line = (
                    (f" {mark}", ink),
                    (finding.message, ""),
                    (f"  {place_label(finding)}", "muted"),
                )
                rows.append(Row(line, target))
                continue
            lines = wrap(finding.message, width, "bold", (f" {mark}", ink))
            rows += [Row(line, target) for line in lines + _details(finding, width)]
            for place in finding.related:
                line = (
                    _INDENT,
                    (f"→ {place.label}", "name"),
                    (f"  {site_label(place.site)}", "muted"),
                )
                rows.append(Row(line, Position(place.step) if place.step != NONE else None))
        return rows


def _details(finding: Finding, width: int) -> list[Line]:
    facts = [("where", place_label(finding)), *finding.evidence, ("remedy", finding.remedy)]
    facts = [(label, text) for label, text in facts if text]
    label_width = min(max((len(label) for label, _ in facts), default=0), 24)
    return [
        line
        for label, text in facts
        for line in wrap(
            text, width, "good" * (label == "remedy"), (f"   {fit(label, label_width)}  ", "muted")
        )
    ]


class WhyPane(Rows):
    HINTS = (("w", "towards the cause"), ("W", "towards the effect"), ("⏎", "go"))

    def follow(self) -> None:
        self.choose_row(self.session.link)
        self.redraw()

    def row_count(self) -> int:
        return max(len(self.session.chain), 1)

    def row(self, index: int, width: int) -> Row:
        session, recording = self.session, self.session.recording
        if not session.chain:
            return notice("Press w to ask why the selected value is what it is.")
        link = session.chain[index]
        element = str(list(link.element)) if link.element else ""
        operator, site = "from outside", None
        if link.step != NONE:
            step = recording.step(link.step)
            site = step.site
            is_backward = step.origin != NONE
            operator = (
                scope_label(recording, step.scope) if is_backward else step_label(recording, step)
            )
            within = recording.within(step.scope)
            operator += "".join(f" #{entry.iteration}" for entry in within[-1:])
        line = (
            ("▶" if index == session.link else " ", "accent"),
            (
                fit(
                    site_label(site) if width > 110 else f":{site.line}" if site else "",
                    22 if width > 110 else 5,
                ),
                "muted",
            ),
            (fit(operator, 24) + " ", "gradient" if operator.startswith("∇") else "name"),
            (value_name(recording, link.value) + element, ""),
            (f" = {link.arithmetic}" if link.arithmetic else "", "accent"),
            (
                f" = {link.number}" if link.number else "",
                "fault" if link.number.lstrip("-") in ("NaN", "inf") else "bold",
            ),
            (f"  {link.remark}", "bold"),
        )
        return Row(line)

    def action_choose(self) -> None:
        if 0 <= self.chosen < len(self.session.chain):
            self.session.follow_link(self.chosen)
            self.post_message(Changed())
