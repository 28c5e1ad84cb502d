"""A guided tour: where to put the cursor, and what to say there. Plain data, without Textual."""

from dataclasses import dataclass
from typing import Literal

from ..graph import View

PaneName = Literal[
    "run", "graph", "source", "values", "timeline",
    "findings", "why", "breakpoints", "parameters", "memory", "output", "console", "code",
]  # fmt: skip


@dataclass(frozen=True)
class Stop:
    step: int
    text: str
    """Two or three sentences of plain text."""
    view: View | None = None
    """The graph's tab; None follows the step's phase."""
    pane: PaneName = "graph"
    """The pane to bring forward. `code` holds core's graphs as text: `f`, `df` and the joint."""
    question: str = ""
    answer: str = ""
    """Shown on the next key, after the learner has had a chance to predict it."""
    answer_step: int | None = None
    """Where the cursor moves with the answer, so that the screen need not give it away before."""


@dataclass(frozen=True)
class Tour:
    title: str
    stops: tuple[Stop, ...]
