"""What each scope around the cursor saved for the backward."""

from functools import partial

from ....tracer.query.names import value_name
from ....tracer.recording import Recording
from ....tracer.store import NONE, ScopeKind
from ...cursor import Position
from ...cursor.caching import per_recording
from ...cursor.moves import forward_of
from ...text.words import byte_size, tensor_type
from ..labels import operator_name, scope_label
from ..probes.saved import Part, saved_by
from ..widgets.charts import beam
from ..widgets.lines import fit
from ..widgets.pane import Listing, Row, notice

_saved_by = per_recording(64)(saved_by)


class MemoryPane(Listing):
    HINTS = (("⏎", "go, and open the scope"),)

    _tree: list[Row] | None = None

    def build(self, width: int) -> list[Row]:
        recording, step = self.session.recording, self.session.cursor.step.id
        origin = forward_of(recording, step)
        scope = int(recording.tables.steps.scope[origin if origin != NONE else step])
        work = partial(_tree, recording, scope, width)
        self.load((scope, width), work, partial(setattr, self, "_tree"), self.small_run)
        return self._tree or [notice("Reading…")]


def _tree(recording: Recording, scope: int, width: int) -> list[Row]:
    path = recording.path(scope)
    total = _saved_by(recording, 0).size

    def row(part: Part, depth: int, label: str, ink: str) -> Row:
        line = (
            (f"{byte_size(part.size):>10} ", ""),
            (fit(beam(part.size / (total or 1), 12), 13), "accent"),
            (fit("  " * depth + label, max(width - 24, 8)), ink),
        )
        return Row(line, Position(part.step, part.value))

    before = [row(Part(0, NONE, 0, total), 0, "saved for the backward, parameters aside", "bold")]
    after: list[Row] = []
    for depth, (parent, child) in enumerate(zip(path, [*path[1:], NONE], strict=True), 1):
        saved = _saved_by(recording, parent)
        parts, others = saved.parts, saved.others
        if child != NONE and all(part.scope != child for part in parts):
            own = Part(child, NONE, recording.scope(child).first, _saved_by(recording, child).size)
            parts, others = (
                sorted([*parts, own], key=lambda part: part.step),
                others - bool(own.size),
            )
        rows = [row(part, depth, *_label(recording, part, child)) for part in parts]
        if others > 0:
            rows.append(
                Row(((f"{' ' * 24}{'  ' * depth}… {others:,} more, none larger", "muted"),))
            )
        split = next((i + 1 for i, part in enumerate(parts) if part.scope == child != NONE), 0)
        before, after = before + rows[:split], rows[split:] + after
    return before + after


def _label(recording: Recording, part: Part, open_scope: int) -> tuple[str, str]:
    if part.scope == NONE:
        type_ = tensor_type(recording.value(part.value).type)
        saver = operator_name(recording, part.step)
        return f"  {value_name(recording, part.value)}  {type_}  for {saver}", ""
    label = f"{'▾' if part.scope == open_scope else '▸'} {scope_label(recording, part.scope)}"
    call = recording.operator_call(part.scope)
    if (
        call
        and call.differentiated_by == "core"
        and recording.scope(part.scope).kind == ScopeKind.LOOP
    ):
        label += f"  residuals: {call.residuals}, {byte_size(call.residual_bytes)}"
    return label, "name"
