"""A direct call of an operator. The bodies run for real, once, while eager autograd records too.

If every run was captured cleanly, core's `df` takes over the results and eager's graph is dropped.
If not, eager's results are returned as they are. Either way nothing runs twice.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor

from .. import torch_private
from ..autodiff.halves import CallGraphs
from ..errors import CaptureError, user_site
from ..ir.control import Operator
from ..ir.nodes import Mask
from ..observer import CallReport, Observer, Residuals
from ..taping.handler import Body
from ..taping.pytrees import function_name
from ..taping.rewrite import NestedCall
from ..taping.tape import GRAD_ON, WRITE_IN_A_TEST, Captures, Overload, Tape, Watcher, input_key
from .handover import Handover
from .replay import Frame
from .terms import Outcome, Terms
from .variants import Variant, variant_of

MOST_VARIANTS = 64
"""Each variant is differentiated and compiled. Beyond this many, eager autograd is quicker."""


class Session:
    """An outermost call, with all the calls inside it."""

    def __init__(self, observer: Observer | None, reason: str, terms: Terms | None) -> None:
        self.observer = observer
        self.reason = reason
        """Why autograd keeps the call. Once there is one, nothing more is captured."""
        self.policy: Residuals = observer.residuals if observer else "save"
        self.watcher = Watcher(sites=bool(observer), mark=observer.mark if observer else None)
        self.handover = Handover(observer)
        self.mark: Any = None
        """Of the innermost open call."""
        self.skipped: dict[Operator, None] = {}
        """The calls that left a body unrun."""
        self.saw_all = True
        """Whether every read of an outer tensor reached the outermost call's captures."""
        self._terms = terms
        self._reports: dict[int, tuple[Any, CallReport]] = {}

    def outermost(
        self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]
    ) -> list[Any]:
        observer = self.observer
        with observer.call(operator.name) if observer else nullcontext() as mark:
            try:
                call = _Call(self, operator, bodies, mark)
                uncached = nullcontext if self.reason else torch_private.without_autocast_cache
                with self._running(call), uncached():
                    results = call.run(*args)
                if self._terms:
                    skipped = [*self.skipped] if self.saw_all else None
                    self._terms.ran(Outcome(mark, operator, args, call.captured, skipped))
                if not self.reason:
                    with self._or_hand_back(), observer.hidden() if observer else nullcontext():
                        variant, tape = call.alone(args, results)
                        node, inputs, held = self.handover.finish(
                            results, variant, tape, self._terms
                        )
                        self._report(
                            call, CallReport("core", "", node, inputs, held, _graphs(variant))
                        )
            finally:
                for each, report in self._reports.values() if observer else ():
                    assert observer
                    observer.report(
                        each, CallReport("autograd", self.reason) if self.reason else report
                    )
        return results

    def apply(self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        """A call inside a body: one entry on that body's tape."""
        observer, tape = self.observer if operator.is_call else None, self.watcher.tape
        with observer.call(operator.name) if observer else nullcontext(self.mark) as mark:
            # A loop's test is not captured. Under vmap, the outer body takes the operators.
            capturing = tape is not None and not torch_private.is_transforming()
            call, before = _Call(self, operator, bodies, mark, capturing), self.handover.bytes
            with self._running(call):
                results = self.watcher.watch(None if capturing else tape, call.run, args)
            if tape and capturing and not self.reason:
                with self._or_hand_back():
                    call.note_on(tape, args, results)
                    if observer:
                        held, graphs = (
                            self.handover.bytes - before,
                            _graphs(call.alone(args, results)[0]),
                        )
                        self._report(call, CallReport("core", residual_bytes=held, graphs=graphs))
        self.saw_all &= not self.reason
        return results

    @contextmanager
    def _running(self, call: "_Call") -> Iterator[None]:
        outer, self.mark = self.mark, call.mark
        try:
            yield
        except BaseException:
            self.reason = self.reason or "it raised an exception"
            raise
        finally:
            self.mark = outer
            self._report(call, CallReport("autograd", "it runs in a loop's test or under vmap"))

    @contextmanager
    def _or_hand_back(self) -> Iterator[None]:
        try:
            yield
        except CaptureError as error:
            self.reason = str(error)

    def _report(self, call: "_Call", report: CallReport) -> None:
        """Reports wait until the outermost call ends: until then it may be handed back."""
        if self.observer and call.operator.is_call:
            self._reports[id(call.mark)] = call.mark, report


def _graphs(variant: Variant) -> CallGraphs:
    return CallGraphs(variant.block, variant.mask, variant.residuals)


class _Call:
    """One call, outermost or not. It runs the operator, and captures each run of a body."""

    def __init__(
        self,
        session: Session,
        operator: Operator,
        bodies: Sequence[Body],
        mark: Any,
        capturing: bool = True,
    ) -> None:
        self.operator = operator
        self.mark = mark
        self._session = session
        self._bodies = bodies
        self._capturing = capturing
        self._captures = Captures()
        self._frames: list[Frame] = []
        self._runs: list[Counter[Variant]] = [Counter() for _ in bodies]
        self._ways: set[Any] = set()
        self._iterations = 0
        self._names: list[str] = []
        if session.observer:
            sources = [function_name(body.source) for body in bodies]
            self._names = bodies[-1].parameters() if operator.is_loop else sources

    def run(self, *args: Any) -> list[Any]:
        blocks: list[Any] = [partial(self._run_body, p) for p in range(len(self._bodies))]
        if self.operator.tests:
            blocks[0] = self._run_test
        results = list(self.operator.run(blocks, *args))
        if self.operator.selectors or not self._iterations:
            self._session.skipped[self.operator] = None
        return results

    @property
    def captured(self) -> Sequence[Tensor]:
        return self._captures.tensors

    def _run_test(self, *inputs: Any) -> Any:
        """The test has no backward. It is captured once, for the text of the graph."""
        session, body = self._session, self._bodies[0]
        known = (*inputs, *self._captures.tensors)
        active = [item for item in known if getattr(item, "requires_grad", False)]
        versions = [*map(torch_private.version, active)]
        if self._iterations or session.reason or not (session.observer and self._capturing):
            results = body.call(*inputs)
        else:
            tape = Tape(inputs, self._captures)
            results = session.watcher.watch(tape, body.call, inputs)
            with suppress(CaptureError):
                self._runs[0][variant_of(tape, results, body, session.policy)] += 1
        if versions != [*map(torch_private.version, active)]:
            session.reason = session.reason or WRITE_IN_A_TEST
        return results

    def _run_body(self, position: int, *inputs: Any) -> Any:
        observer = self._session.observer
        index = self._iterations if self.operator.is_loop else position
        self._iterations += 1
        scope = self.operator.scope(observer, index, self._names, inputs) if observer else None
        if scope is None:
            return self._capture(position, inputs, self.mark)
        with scope as mark:
            return self._capture(position, inputs, mark)

    def _capture(self, position: int, inputs: Sequence[Any], scope: Any) -> Any:
        session, body, runs = self._session, self._bodies[position], self._runs[position]
        if session.reason or not self._capturing:
            session.saw_all = False
            return body.call(*inputs)
        tape, writes = Tape(inputs, self._captures), session.handover.writes
        results = session.watcher.watch(tape, body.call, inputs)
        session.reason = session.reason or session.watcher.missed
        if session.reason:
            return results
        try:
            # What a nested call wrote to is not on this tape, so nothing here can be run again.
            policy = session.policy if session.handover.writes == writes else "save"
            variant = variant_of(tape, results, body, policy)
            if variant not in runs:
                self._admit(tape)
            saved = session.handover.add(variant, tape)
        except CaptureError as error:
            session.reason = str(error)
            return results
        runs[variant] += 1
        self._frames.append(Frame(variant, saved, tape.marks or (), scope, self.mark))
        return results

    def _admit(self, tape: Tape) -> None:
        """Counts a new variant. What nested calls did makes no difference."""
        own = tuple(entry for entry in tape.entries if isinstance(entry[0], Overload))
        self._ways.add((own, len(self._captures.tensors)))
        if len(self._ways) > MOST_VARIANTS:
            raise CaptureError(f"its iterations differ in more than {MOST_VARIANTS} ways")

    def alone(self, args: Sequence[Any], results: Sequence[Any]) -> tuple[Variant, Tape]:
        """The block that holds just this call, and the tape that it is made from."""
        tape = Tape([], Captures())
        self.note_on(tape, args, results)
        return variant_of(tape, results, None, self._session.policy), tape

    def note_on(self, tape: Tape, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Writes the finished call on the tape of the block that holds it."""
        if not self._frames or not results:
            return
        operands = [*args, *self._captures.tensors]
        blocks = tuple(
            max(reversed(runs), key=runs.__getitem__).block if runs else body.name
            for body, runs in zip(self._bodies, self._runs, strict=True)
        )
        gives = tuple(isinstance(result, Tensor) and result.requires_grad for result in results)
        needs = self._needs(len(operands) - self.operator.selectors, gives)
        differ = len({variant.outline for variant in self._runs[-1]}) > 1
        note = "iterations differ; this is the most frequent" if differ else ""
        call = NestedCall(self.operator, blocks, needs, gives, note)
        site = user_site() if self._session.observer else None
        references, types = tuple(map(tape.refer, operands)), tuple(map(input_key, results))
        tape.entries.append((call, references, (), GRAD_ON, len(results) + 1, site, types))
        tape.marks.append(self.mark)
        for result in results:
            # A result that the tape knows already keeps its slot, and so its history.
            if isinstance(result, Tensor):
                tape.slots.setdefault(id(result), len(tape.items))
            tape.items.append(result)
        tape.items.append(self.operator.tape_of(self._frames))

    def _needs(self, count: int, gives: Mask) -> Mask:
        """The inputs to which a run of a body hands a gradient, and the carries that get one."""
        carries = self.operator.carries
        needs = [*gives[:carries], *[False] * (count - carries)]
        for runs in self._runs[self.operator.tests :]:
            for variant in runs:
                for position, gradient in enumerate(variant.derivative.backward.outputs):
                    needs[position] |= gradient is not None
        return tuple(needs)
