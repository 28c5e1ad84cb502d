"""What the analyses return."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..store import Phase, Site, Within

Severity = Literal["error", "warning", "note"]
Element = tuple[int, ...]


class Link(NamedTuple):
    """One step of a "why" chain."""

    step: int
    """The step that made `value`, or -1 if it came from outside the recording."""
    value: int
    element: Element | None
    """None where the elements were dropped."""
    number: str
    """That element, such as `NaN` or `0.25`; empty if unknown."""
    arithmetic: str
    """How it came about, such as `0 ÷ 0`; empty if the step only moved it."""
    remark: str = ""
    """Such as `NaN born here`."""


class Place(NamedTuple):
    """Another end of a fault, such as the operator that saved an overwritten tensor."""

    label: str
    step: int
    site: Site | None
    within: tuple[Within, ...]


@dataclass(frozen=True)
class Finding:
    """One root cause. `op`, `site` and `within` are those of the forward operator to blame."""

    kind: str
    severity: Severity
    message: str
    """One line, without the place."""
    phase: Phase = "forward"
    op: str = ""
    site: Site | None = None
    step: int = -1
    """Where to look: a backward step if the fault arose there, and -1 if there is no such step."""
    within: tuple[Within, ...] = ()
    remedy: str = ""
    evidence: tuple[tuple[str, str], ...] = ()
    """Rows of a label and a text."""
    related: tuple[Place, ...] = ()
    chain: tuple[Link, ...] = ()
    """From the loss or gradient that showed the fault back to its cause."""

    @property
    def file(self) -> str | None:
        return self.site.file if self.site else None

    @property
    def line(self) -> int | None:
        return self.site.line if self.site else None
