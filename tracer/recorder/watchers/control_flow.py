"""Core's observer: makes scopes of its calls, iterations and branches, forward and backward."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from ....core.observer import CallReport, Residuals, ZeroReason
from ...store import NONE, Event, OperatorCall, Role, Run, ScopeKind, Zero
from ...torch_private import unwrapped
from ..aten.dispatch import Dispatch
from ..backward.engine import Passes
from ..backward.mirror import Inflow
from ..journal.live_scope import LiveScope
from ..state.gate import unoverridden
from ..state.links import NodeLink
from ..state.state import RunWatcher, State

_CONDITIONALS = ("cond", "switch")


class Mark(int):
    """A step or a scope, with what its backward will need. It lives as long as core's graph."""

    link: NodeLink
    branches: Sequence[str] = ()
    trips = 0
    length = 0


def _mark(id_: int, link: NodeLink) -> Mark:
    mark = Mark(id_)
    mark.link = link
    return mark


class CoreObserver(RunWatcher):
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
        scope_kind = ScopeKind.CONDITIONAL if kind in _CONDITIONALS else ScopeKind.LOOP
        caller = sys._getframe()
        scope = LiveScope(scope_kind, self._journal.texts[kind], self._scopes.place(caller)[0])
        scope.site = self._stacks.site(caller)
        del caller
        with self._inside(scope) as mark:
            self._calls.append(mark)
            try:
                yield mark
            finally:
                self._calls.pop()
                if scope_kind == ScopeKind.LOOP:
                    scope.index = mark.trips
                    self._journal.scopes.set(scope.row, "index", mark.trips)

    @contextmanager
    def iteration(
        self, index: int, names: Sequence[str], carries: Sequence[object]
    ) -> Iterator[int]:
        if not (self._gate.records() and self._calls):
            yield NONE
            return
        call = self._calls[-1]
        call.trips = index + 1
        scope = LiveScope(ScopeKind.ITERATION.value, NONE, call.link.stack, index)
        scope.site = call.link.scope.site
        values = [self._value(carry) for carry in carries]
        scope.inflow = Inflow(0, 0, declared=values)
        with self._inside(scope, values) as mark:
            for slot, (name, value) in enumerate(zip(names, values, strict=False)):
                if value != NONE:
                    text = self._journal.texts[name]
                    self._scopes.add_port(scope.row, Role.CARRY, slot, value, name=text)
            yield mark

    @unoverridden
    def level(self, length: int, taken: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        if not (self._gate.records() and self._calls):
            return
        self._calls[-1].length = length
        # Under vmap, the rows of a recorded value are no longer the scan's elements.
        if all(unwrapped(tensor).shape == tensor.shape for tensor in (*taken, *made)):
            for role, tensors in ((Role.ARGUMENT, taken), (Role.RESULT, made)):
                self._scopes.add_ports(self._scopes.row(), role, map(self._value, tensors))

    @contextmanager
    def branch(self, taken: bool | int, names: Sequence[str]) -> Iterator[int]:
        if not (self._gate.records() and self._calls):
            yield NONE
            return
        call = self._calls[-1]
        call.branches = names
        name = names[int(not taken) if isinstance(taken, bool) else taken]
        text = self._journal.texts[name]
        scope = LiveScope(ScopeKind.BRANCH.value, text, call.link.stack, int(taken))
        with self._inside(scope) as mark:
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
        scope = call.link.scope
        scope.detail = self._journal.texts[json.dumps(detail._asdict())]
        self._journal.scopes.set(call, "detail", scope.detail)
        if report.node is not None:
            self.adopt(call, report.node, report.inputs)

    @unoverridden
    def adopt(self, call: int, node: Any, inputs: Sequence[Tensor]) -> None:
        if isinstance(call, Mark):
            values = [self._ledger.last_value(t) for t in inputs if t.requires_grad]
            self._links.attach(node, replace(call.link, inputs=values))

    @unoverridden
    def filled(self, call: int, zeros: Tensor, reason: ZeroReason) -> None:
        if mirror := self._mirror():
            if isinstance(call, Mark):
                mirror.go_between_nodes(call.link.scope)
            value = self._outputs.made(zeros, self._journal.steps.count)
            arguments = {"reason": Zero(reason)}
            self._scopes.add_event(Event.ZEROS, (), [value], arguments, self._scopes.backward)

    def rewind_to(self, scope: int) -> None:
        if (mirror := self._mirror()) and isinstance(scope, Mark):
            mirror.go_between_nodes(scope.link.scope)

    @contextmanager
    def node(self, step: int, cotangents: Sequence[Tensor | None]) -> Iterator[list[Tensor | None]]:
        gradients: list[Tensor | None] = []
        if not ((mirror := self._mirror()) and isinstance(step, Mark)):
            yield gradients
            return
        scope = mirror.enter_node(step.link, NONE, cotangents)
        yield gradients
        primals = [*step.link.inputs, *[NONE] * len(gradients)]
        mirror.leave_node(scope, gradients, primals)

    def carry_gradients(self, iteration: int, gradients: Sequence[Tensor | None]) -> None:
        if (mirror := self._mirror()) and isinstance(iteration, Mark):
            mirror.go_between_nodes(iteration.link.scope)
            values = map(self._value, gradients)
            self._scopes.add_ports(self._scopes.row(), Role.HANDED, values, iteration.link.inputs)

    def _mirror(self) -> Any:
        return self._passes.mirror if self._gate.records() else None

    @contextmanager
    def _inside(self, scope: LiveScope, inputs: Sequence[int] = ()) -> Iterator[Mark]:
        scopes = self._scopes
        self._links.settle()
        scopes.enter(scope)
        try:
            yield _mark(scopes.row(), NodeLink(NONE, scope, scope.stack, inputs, ()))
        except BaseException as error:
            scopes.leave(scope, error)
            raise
        self._links.settle()
        scopes.leave(scope)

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
