"""Each parameter's norm, and its gradient's in the pass at hand."""

import math
from functools import partial

from ....tracer.query.names import value_name
from ....tracer.recording import Recording
from ....tracer.store import NONE
from ...cursor import Position
from ...text.words import number, tensor_type
from ..probes.gradients import Parameter, parameters, pass_at_hand
from ..widgets.charts import beam
from ..widgets.lines import Span, fit
from ..widgets.pane import Listing, Row, notice

_DECADES = 8


class ParametersPane(Listing):
    HINTS = (("⏎", "go to its gradient"),)

    _table: list[Row] | None = None

    def build(self, width: int) -> list[Row]:
        recording = self.session.recording
        pass_ = pass_at_hand(recording, self.session.cursor.step.id)
        if pass_ == NONE:
            return [notice("No backward pass ran.")]
        work = partial(_table, recording, pass_, width)
        self.load((pass_, width), work, partial(setattr, self, "_table"), self.small_run)
        return self._table or [notice("Reading…")]


def _table(recording: Recording, pass_: int, width: int) -> list[Row]:
    found = parameters(recording, pass_)
    if not found:
        return [notice("This pass reached no parameter.")]
    names = [value_name(recording, parameter.value) for parameter in found]
    name_width = min(max(12, *map(len, names)), max(width - 48, 12))
    norms = [_norm(recording, parameter.gradient) for parameter in found]
    largest = max((norm for norm in norms if norm and math.isfinite(norm)), default=1)
    title = fit(f"pass {recording.scope(pass_).index}", name_width)
    rows = [Row(((f" {title}  {'type':14}{'‖value‖':>10}{'‖gradient‖':>12}  log scale", "muted"),))]
    for parameter, name, norm in zip(found, names, norms, strict=True):
        level = 1 + math.log10(norm / largest) / _DECADES if norm and math.isfinite(norm) else 0
        own = _norm(recording, parameter.value)
        text, ink = _gradient_label(parameter, norm)
        line = (
            (f" {fit(name, name_width)}  ", "name"),
            (fit(tensor_type(recording.value(parameter.value).type), 14), "muted"),
            (f"{'' if own is None else number(own):>10}", ""),
            (f"{text:>12}  ", ink),
            (beam(max(level, 0), min(width - name_width - 42, 24)), "gradient"),
        )
        shown = parameter.gradient if parameter.gradient != NONE else parameter.value
        rows.append(Row(line, Position(parameter.step, shown)))
    return rows


def _norm(recording: Recording, value: int) -> float | None:
    statistics = recording.value(value).statistics if value != NONE else None
    return statistics.norm if statistics else None


def _gradient_label(parameter: Parameter, norm: float | None) -> Span:
    if norm is None:
        return (
            (f"{parameter.shares} shares", "muted") if parameter.shares > 1 else ("none", "accent")
        )
    return (number(norm), "") if math.isfinite(norm) else (f"✗ {number(norm)}", "fault")
