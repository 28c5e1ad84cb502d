"""Core's observer: makes scopes of its calls, iterations and branches, forward and backward."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from ....core.observer import CallReport, Residuals, ZeroReason
from ...store import NONE, Event, OperatorCall, Role, Run, ScopeKind, Zero
from ...torch_private import unwrapped
from ..aten.dispatch import Dispatch
from ..backward.engine import Passes
from ..backward.mirror import Inflow
from ..journal.scopes import Frame
from ..state.gate import unoverridden
from ..state.links import Link
from ..state.state import State, Watcher
from ..tensors.uses import Use

_CONDITIONALS = ("cond", "switch")


class Mark(int):
    """A step or a scope, with what its backward will need. It lives as long as core's graph."""

    link: Link
    branches: Sequence[str] = ()
    trips = 0
    length = 0


def _mark(id_: int, link: Link) -> Mark:
    mark = Mark(id_)
    mark.link = link
    return mark


class ControlFlow(Watcher):
    def __init__(
        self, state: State, residuals: Residuals, run: Run, dispatch: Dispatch, passes: Passes
    ) -> None:
        super().__init__(state)
        self.residuals: Residuals = residuals
        self._run, self._dispatch, self._passes = run, dispatch, passes
        self._calls: list[Mark] = []
        self._graphs: dict[Callable[[], dict[str, str]], int] = {}

    def hidden(self) -> AbstractContextManager[None]:
        return self._gate.hidden()

    def mark(self) -> int:
        if not self._gate.records():
            return NONE
        link = self._dispatch.last_link()
        return _mark(link.step, link)

    @contextmanager
    def call(self, kind: str) -> Iterator[int]:
        if not self._gate.records():
            yield NONE
            return
        scope = ScopeKind.CONDITIONAL if kind in _CONDITIONALS else ScopeKind.LOOP
        caller = sys._getframe()
        frame = Frame(scope.value, self._journal.texts[kind], self._scopes.place(caller)[0])
        frame.site = self._stacks.site(caller)
        del caller
        with self._inside(frame) as mark:
            self._calls.append(mark)
            try:
                yield mark
            finally:
                self._calls.pop()
                if scope == ScopeKind.LOOP:
                    frame.index = mark.trips
                    self._journal.scopes.set(frame.row, "index", mark.trips)

    @contextmanager
    def iteration(
        self, index: int, names: Sequence[str], carries: Sequence[object]
    ) -> Iterator[int]:
        if not (self._gate.records() and self._calls):
            yield NONE
            return
        call = self._calls[-1]
        call.trips = index + 1
        frame = Frame(ScopeKind.ITERATION.value, NONE, call.link.stack, index)
        frame.site = call.link.frame.site
        values = [self._value(carry) for carry in carries]
        frame.inflow = Inflow(0, 0, declared=values)
        with self._inside(frame, values) as mark:
            for slot, (name, value) in enumerate(zip(names, values, strict=False)):
                if value != NONE:
                    text = self._journal.texts[name]
                    self._scopes.add_port(frame.row, Role.CARRY, slot, value, name=text)
            yield mark

    @unoverridden
    def level(self, length: int, taken: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        if not (self._gate.records() and self._calls):
            return
        self._calls[-1].length = length
        # Under vmap, the rows of a recorded value are no longer the scan's elements.
        if all(unwrapped(tensor).shape == tensor.shape for tensor in (*taken, *made)):
            for role, tensors in ((Role.ARGUMENT, taken), (Role.RESULT, made)):
                for slot, tensor in enumerate(tensors):
                    self._scopes.add_port(self._scopes.row(), role, slot, self._value(tensor))

    @contextmanager
    def branch(self, taken: bool | int, names: Sequence[str]) -> Iterator[int]:
        if not (self._gate.records() and self._calls):
            yield NONE
            return
        call = self._calls[-1]
        call.branches = names
        name = names[int(not taken) if isinstance(taken, bool) else taken]
        frame = Frame(
            ScopeKind.BRANCH.value, self._journal.texts[name], call.link.stack, int(taken)
        )
        with self._inside(frame) as mark:
            yield mark

    @unoverridden
    def report(self, call: int, report: CallReport) -> None:
        if not isinstance(call, Mark):
            return
        detail = OperatorCall(
            report.differentiated_by,
            report.reason,
            self.residuals,
            report.residual_bytes,
            tuple(call.branches),
            self._store(report.graphs),
            call.length,
        )
        frame = call.link.frame
        frame.detail = self._journal.texts[json.dumps(detail._asdict())]
        self._journal.scopes.set(call, "detail", frame.detail)
        if report.node is not None:
            self.adopt(call, report.node, report.inputs)

    @unoverridden
    def adopt(self, call: int, node: Any, inputs: Sequence[Tensor]) -> None:
        if isinstance(call, Mark):
            values = [self._tracker.last_value(t) for t in inputs if t.requires_grad]
            self._links.attach(node, call.link._replace(inputs=values))

    @unoverridden
    def filled(self, call: int, zeros: Tensor, reason: ZeroReason) -> None:
        if mirror := self._mirror():
            if isinstance(call, Mark):
                mirror.go_between_nodes(call.link.frame)
            value = self._tracker.made(zeros, self._journal.steps.count).value
            arguments = {"reason": Zero(reason)}
            self._scopes.add_event(Event.ZEROS, (), [value], arguments, self._scopes.backward)

    def rewind_to(self, scope: int) -> None:
        if (mirror := self._mirror()) and isinstance(scope, Mark):
            mirror.go_between_nodes(scope.link.frame)

    @contextmanager
    def node(self, step: int, cotangents: Sequence[Tensor | None]) -> Iterator[list[Tensor | None]]:
        gradients: list[Tensor | None] = []
        if not ((mirror := self._mirror()) and isinstance(step, Mark)):
            yield gradients
            return
        frame = mirror.enter_node(step.link, NONE, cotangents)
        yield gradients
        primals = [*step.link.inputs, *[NONE] * len(gradients)]
        mirror.leave_node(frame, gradients, primals)

    def carry_gradients(self, iteration: int, gradients: Sequence[Tensor | None]) -> None:
        if (mirror := self._mirror()) and isinstance(iteration, Mark):
            mirror.go_between_nodes(iteration.link.frame)
            pairs = zip(gradients, iteration.link.inputs, strict=False)
            for slot, (gradient, primal) in enumerate(pairs):
                if gradient is not None:
                    row = self._scopes.row()
                    self._scopes.add_port(row, Role.HANDED, slot, self._value(gradient), primal)

    def _mirror(self) -> Any:
        return self._passes.mirror if self._gate.records() else None

    @unoverridden
    def _value(self, item: object) -> int:
        return self._tracker.read(item, Use.HANDS_OVER).value if isinstance(item, Tensor) else NONE

    @contextmanager
    def _inside(self, frame: Frame, inputs: Sequence[int] = ()) -> Iterator[Mark]:
        scopes = self._scopes
        self._links.settle()
        scopes.enter(frame)
        try:
            yield _mark(scopes.row(), Link(NONE, frame, frame.stack, inputs, ()))
        except BaseException as error:
            scopes.leave(frame, error)
            raise
        self._links.settle()
        scopes.leave(frame)

    def _store(self, graphs: Callable[[], dict[str, str]] | None) -> int:
        if graphs is None:
            return NONE
        if graphs not in self._graphs:
            with self.hidden():
                texts = graphs()
            if texts not in self._run.graphs:
                self._run.graphs.append(texts)
            self._graphs[graphs] = self._run.graphs.index(texts)
        return self._graphs[graphs]
