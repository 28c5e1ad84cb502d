"""The step's operands, and the selected one beside its gradient."""

from functools import partial
from itertools import zip_longest

import numpy as np

from ....tracer.query import Pair, pair_of
from ....tracer.recording import Recording
from ....tracer.store import NONE, Event, Operand, OperandFlag, ScopeKind, StepFlag, rows_of
from ...cursor import Position
from ...text.words import number, tensor_type
from ..background import QUICK_ELEMENTS
from ..labels import call_label, element_label, magnitude, name_at, scope_label
from ..widgets.charts import heat_map, histogram, real_numbers
from ..widgets.lines import Line, fit, fit_line, wrap
from ..widgets.pane import Changed, Listing, Row, notice

_MOST_OPERANDS = 8
_FEW_ELEMENTS = 4
_EVENTS = {
    Event.REFRESH: "It has changed: another view of its memory was written to.",
    Event.DROPPED: "The steps here were not kept: see --memory and --passes.",
}


class ValuesPane(Listing):
    HINTS = (("↑↓", "select"), ("I", "gradient"), ("x", "table"), ("^s", "save"))

    _detail: list[Line] | None = None

    def follow(self) -> None:
        self.top = 0
        self.redraw()

    def build(self, width: int) -> list[Row]:
        recording, cursor = self.session.recording, self.session.cursor
        rows = [Row(line) for line in self._heading(width)] + self._operands(width)
        if cursor.value == NONE:
            return rows
        pair = pair_of(recording, cursor.value, cursor.step.id)
        if self.session.predicting and pair.value == cursor.value:
            pair = Pair(pair.value, NONE)
        name = name_at(recording, cursor.step.id, pair.value)
        room = self.drawn_size.height - len(rows) - 2
        work = partial(_side_by_side, recording, pair, name, cursor.value, width, room)
        quick = recording.value(cursor.value).type.size <= QUICK_ELEMENTS
        self.load(
            (pair, name, cursor.value, width, room), work, partial(setattr, self, "_detail"), quick
        )
        detail = map(Row, self._detail) if self._detail else [notice("Reading…")]
        return [*rows, Row((("─" * width, "faint"),)), *detail]

    def _heading(self, width: int) -> list[Line]:
        recording, step = self.session.recording, self.session.cursor.step
        if step.op == Event.RAISE:
            error = f"{step.arguments.get('type')}: {step.arguments.get('message')}"
            return wrap(error, width, "", (" ✗ ", "fault"))
        lines = wrap(call_label(recording, step)[: 3 * width], width, "bold", (" ", ""))
        if step.op in _EVENTS:
            lines = wrap(_EVENTS[step.op], width, "bold", (" ", ""))
        if recording.tables.scopes.kind[step.scope] == ScopeKind.OPERATOR:
            operator = (f" {scope_label(recording, step.scope)}", "gradient")
            if step.op == Event.PASS_ON:
                return [(operator, (" needs no arithmetic", "muted"))]
            lines.insert(0, (operator, (" runs", "muted")))
        if step.flags & StepFlag.FAILED:
            ending = recording.run.ending
            error = (
                f"{ending.error_type}: {ending.message}" if ending.step == step.id else "It raised."
            )
            lines += wrap(error, width, "", (" ✗ ", "fault"))
        return lines

    def _operands(self, width: int) -> list[Row]:
        recording, cursor = self.session.recording, self.session.cursor
        operands = (*cursor.step.inputs, *cursor.step.outputs)
        values = [operand.value for operand in operands]
        selected = values.index(cursor.value) if cursor.value in values else NONE
        first = max(min(selected - _MOST_OPERANDS // 2, len(operands) - _MOST_OPERANDS), 0)
        shown = operands[first : first + _MOST_OPERANDS]
        names = [name_at(recording, cursor.step.id, operand.value) for operand in shown]
        types = [tensor_type(recording.value(operand.value).type) for operand in shown]
        type_width = max(map(len, types), default=0)
        name_width = min(max(map(len, names), default=0), max(width - type_width - 19, 8))
        rows = []
        for operand, name, type_ in zip(shown, names, types, strict=True):
            chosen = operand.value == cursor.value
            line = (
                ("▶" if chosen else " ", "accent"),
                ("out " if OperandFlag.OUTPUT in operand.flags else "in  ", "muted"),
                (fit(name, name_width), "gradient" if name.startswith("∇") else "name"),
                (f"  {type_:{type_width}}  ", "muted"),
                magnitude(recording.value(operand.value)),
                (f"  {self._remark(operand)}".rstrip(), "accent"),
            )
            line = self.highlight(line, width) if chosen else line
            rows.append(Row(line, Position(cursor.step.id, operand.value)))
        if len(shown) < len(operands):
            rows.append(notice(f"{first + 1}–{first + len(shown)} of {len(operands):,} operands"))
        return rows

    def _remark(self, operand: Operand) -> str:
        session, step = self.session, self.session.cursor.step
        if OperandFlag.OUTPUT in operand.flags:
            finding = session.finding_here
            for link in (*session.chain, *(finding.chain if finding else ())):
                if (link.step, link.value) == (step.id, operand.value) and link.arithmetic:
                    return link.arithmetic
        if OperandFlag.WRITTEN in operand.flags:
            return "overwritten"
        saved = OperandFlag.SAVED in operand.flags
        if step.origin != NONE and OperandFlag.OUTPUT not in operand.flags:
            operands = session.recording.tables.operands
            saved = (
                operand.value
                in operands.value[rows_of(operands.step, step.origin, step.origin + 1)]
            )
        return "saved" if saved else ""

    def action_travel(self, rows: int) -> None:
        if abs(rows) > 1:
            self.wheel(rows)
        else:
            self.session.cursor.select_operand(rows)
            self.post_message(Changed())

    def clicked(self, x: int, y: int) -> None:
        super().clicked(x, y)
        self.chosen = NONE


def _side_by_side(
    recording: Recording, pair: Pair, name: str, selected: int, width: int, room: int
) -> list[Line]:
    columns = [(pair.value, name, "name")]
    if pair.gradient != NONE:
        columns.append((pair.gradient, f"{'share of ' * pair.partial}∇{name}", "gradient"))
    each = min((width - 1) // len(columns), 66)
    blocks = [
        [
            ((title, f"{ink} bold" + " underline" * (value == selected)),),
            *_describe(recording, value, ink, each - 2, room),
        ]
        for value, title, ink in columns
    ]
    return [
        ((" ", ""), *(span for line in lines for span in fit_line(line, each)))
        for lines in zip_longest(*blocks, fillvalue=())
    ]


def _describe(recording: Recording, id_: int, ink: str, width: int, room: int) -> list[Line]:
    value = recording.value(id_)
    statistics = value.statistics
    if value.type.size == 0:
        return [(("no elements", "muted"),)]
    if (value.type.size == 1 and not value.type.dtype.startswith("complex")) or not statistics:
        return [(magnitude(value),)]
    faults = [
        f"{n:,} {kind}" for n, kind in ((statistics.nans, "NaN"), (statistics.infs, "inf")) if n
    ]
    lines: list[Line] = [_fact("norm", number(statistics.norm, 4))]
    if faults:
        lines = [((f"✗ {', '.join(faults)}", "fault"), (f" of {value.type.size:,}", "muted"))]
    if statistics.nans + statistics.infs < value.type.size:
        facts = {"mean": statistics.mean, "min": statistics.minimum, "max": statistics.maximum}
        lines += [_fact(label, number(fact, 4)) for label, fact in facts.items()]
    array = recording.array(id_)
    if array is None:
        return [*lines, (("elements not kept", "muted"),)]
    numbers = real_numbers(array).reshape(array.shape or 1)
    if array.size <= _FEW_ELEMENTS:
        lines = lines[:1]
        elements = np.ndenumerate(array)
        return [*lines, *(_fact(str(list(at)), element_label(item)) for at, item in elements)]
    lines += histogram(numbers.ravel(), width, ink)
    return [*lines, *heat_map(numbers, width, max(room - len(lines), 3))]


def _fact(label: str, text: str) -> Line:
    return ((f"{label:5} ", "muted"), (text, "fault" if text in ("NaN", "inf", "-inf") else ""))
