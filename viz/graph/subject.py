"""The run as one drawing speaks of it: in printable names, and with its iteration's carries."""

from ...tracer import query
from ...tracer.recording import Recording
from ...tracer.store import NONE, Role, ScopeKind, ValueFlag
from ..text.words import plain
from .model import Measure, Quantity


class Subject:
    def __init__(self, recording: Recording, scope: int) -> None:
        self.recording = recording
        self.iteration = scope if recording.kind(scope) == ScopeKind.ITERATION else NONE
        self.carries = query.carry_names(recording, self.iteration)

    def operands(self, step: int) -> query.Operands:
        return query.operands(self.recording, step)

    def gradients(self, scope: int, role: Role) -> list[tuple[int, int]]:
        """The (gradient, primal) pairs that a scope received or handed."""
        return [(port.value, port.primal) for port in self.recording.ports(scope, role)]

    def is_parameter(self, value: int) -> bool:
        return value != NONE and self.recording.is_flagged(value, ValueFlag.PARAMETER)

    def label(self, step: int) -> str:
        return plain(query.operator_name(self.recording.op(step)))

    def line(self, step: int) -> int:
        return next((site.line for site in self.recording.stack(step)), 0)

    def name(self, value: int) -> str:
        return plain(query.primal_name(self.recording, value, self.iteration))

    def given_name(self, value: int) -> str:
        return plain(query.given_name(self.recording, value, self.iteration))

    def result_name(self, step: int) -> str:
        return plain(query.result_name(self.recording, step, self.iteration))

    def as_named(self, value: int) -> int:
        return query.as_named(self.recording, value, self.iteration)

    def shape(self, value: int) -> str:
        return "×".join(map(str, self.recording.type(value).shape))

    def measure(self, value: int) -> Measure:
        type_ = self.recording.type(value)
        if type_.size == 1 and "complex" not in type_.dtype:
            return Measure.SCALAR
        return Measure.NORM if type_.is_inexact else Measure.NOTHING

    def quantity(self, *parts: int) -> Quantity:
        """Of one value, or of the sum of several."""
        recording, measure = self.recording, self.measure(parts[0])
        fault = query.fault_of(recording, list(parts))
        if measure != Measure.SCALAR or fault:
            return Quantity(parts[-1], query.norm_of_sum(recording, parts), fault)
        means = [found.mean for found in map(recording.statistics, parts) if found]
        return Quantity(parts[-1], sum(means) if len(means) == len(parts) else None)
