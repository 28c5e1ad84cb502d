"""Each parameter's norm, its gradient's in the pass at hand, and what the update made of it."""

import math

from ....tracer import query
from ....tracer.recording import Recording
from ....tracer.store import NONE
from ...cursor import Position
from ...text.words import number, tensor_type
from ..state.background import QUICK_ELEMENTS, is_short
from ..widgets.charts import beam
from ..widgets.lines import Inked, fit, fit_name
from ..widgets.pane import Listing, ListRow, notice
from .labels import moment_label

_DECADES = 8
_HEADINGS = ("‖value‖", "‖gradient‖", "‖update‖")
_NUMBER, _STATE, _SHORTEST_BEAM, _LONGEST_BEAM = 11, 15, 9, 24
"""The columns' widths. The beam, and then the type, take what room the names leave."""


class ParametersPane(Listing):
    HINTS = (("⏎", "go to its gradient"),)

    def build(self, width: int) -> list[ListRow]:
        recording = self.session.recording
        pass_ = query.pass_for(recording, self.session.cursor.step.id)
        if pass_ == NONE:
            return [notice("No backward pass ran.")]
        # The update's norm needs all the elements.
        quick = is_short(recording) and _elements(recording, pass_) <= QUICK_ELEMENTS
        return self.load(_table, pass_, width, quick=quick) or [notice("Reading…")]


def _elements(recording: Recording, pass_: int) -> int:
    return sum(recording.type(p.value).size for p in query.parameters(recording, pass_))


def _table(recording: Recording, pass_: int, width: int) -> list[ListRow]:
    found, scope = query.parameters(recording, pass_), recording.scope(pass_)
    if not found:
        return [notice("This pass reached no parameter.")]
    title = moment_label(recording, min(scope.first, len(recording) - 1)) or f"pass {scope.index}"
    names = [query.value_name(recording, parameter.value) for parameter in found]
    room = width - 1 - len(_HEADINGS) * _NUMBER - _STATE
    name_width = min(max(map(len, [title, *names])), max(room, 12))
    types = [f"  {tensor_type(recording.type(parameter.value))}" for parameter in found]
    type_width = max(map(len, types))
    type_width *= name_width + type_width + _SHORTEST_BEAM < room
    beam_width = min(room - name_width - type_width - 1, _LONGEST_BEAM)
    beam_width *= beam_width >= _SHORTEST_BEAM
    norms = [p.gradient.norm(recording) if p.gradient else None for p in found]
    largest = max((norm for norm in norms if norm and math.isfinite(norm)), default=1)
    heading = " " + fit(title, name_width) + fit("  type", type_width)
    heading += "".join(text.rjust(_NUMBER) for text in _HEADINGS) + fit("  state", _STATE)
    rows = [ListRow(((heading + " log scale" * bool(beam_width), "muted"),))]
    for parameter, name, type_, norm in zip(found, names, types, norms, strict=True):
        value, gradient = parameter.value, parameter.gradient
        level = 1 + math.log10(norm / largest) / _DECADES if norm and math.isfinite(norm) else 0
        is_trained = parameter.state == query.ParameterState.TRAINED
        line = (
            (f" {fit_name(name, name_width)}", "name"),
            (fit(type_, type_width), "muted"),
            _cell(query.norm(recording, value), True),
            _cell(norm, gradient is not None),
            _cell(query.distance_moved(recording, parameter), parameter.updated != NONE),
            (
                fit(f"  {parameter.state.replace('_', ' ')}", _STATE),
                "muted" if is_trained else "accent",
            ),
            (f" {beam(max(level, 0), beam_width)}" if beam_width else "", "gradient"),
        )
        rows.append(
            ListRow(line, Position(parameter.step, gradient.parts[-1] if gradient else value))
        )
    return rows


def _cell(norm: float | None, exists: bool) -> Inked:
    if norm is None:
        return ("not kept" if exists else "none").rjust(_NUMBER), "muted"
    if math.isfinite(norm):
        return number(norm).rjust(_NUMBER), ""
    return f"✗ {number(norm)}".rjust(_NUMBER), "fault"
