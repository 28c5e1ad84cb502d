"""A direct call of an operator. The bodies run for real, once, while eager autograd records too.

If every run was taped cleanly, core's `df` takes over the results and eager's graph is dropped.
If not, the call is *handed back*: eager's results are returned as they are. Nothing runs twice.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..exceptions import CaptureError, user_site
from ..ir.control import ControlOp
from ..ir.nodes import Mask
from ..observer import CallReport, Residuals
from ..observer import current as current_observer
from ..taping import handler
from ..taping.handler import Body
from ..taping.pytrees import function_name, requires_grad
from ..taping.rewrite import NestedCall
from ..taping.tape import GRAD_ON, WRITE_IN_A_TEST, Captures, Overload, Tape, TapeWriter, input_key
from .handover import Handover
from .replay import DirectFrame
from .terms import CallOutcome, Terms, take_terms
from .variants import Variant, variant_of

MOST_VARIANTS = 64
"""Each variant is differentiated and compiled. Beyond this many, eager autograd is quicker."""


def apply(operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
    """Sends a call to the trace or the call that it is in, or else makes it an outermost call."""
    if outer := handler.current():
        return outer.apply(operator, bodies, args)
    terms = take_terms()
    reason = torch_private.why_autograd_must_differentiate() or (terms.reason if terms else "")
    call = OutermostCall(reason if torch.is_grad_enabled() else "gradients are off", terms)
    with handler.handling(call):
        return call.run(operator, bodies, args)


class OutermostCall:
    """An outermost call, with all the calls inside it."""

    def __init__(self, reason: str, terms: Terms | None) -> None:
        self.observer = observer = current_observer()
        self.reason = reason
        """Why the call is handed back. Once there is one, nothing more is taped."""
        self.policy: Residuals = observer.residuals if observer else "save"
        self.writer = TapeWriter(user_site, mark=observer.mark) if observer else TapeWriter()
        self.handover = Handover(observer)
        self.mark: Any = None
        """The observer's mark for the innermost running call."""
        self.skipped: dict[ControlOp, None] = {}
        """The calls that left a body unrun."""
        self.saw_all = True
        """Whether every read of an outer tensor reached the outermost call's captures."""
        self._terms = terms
        self._reports: dict[int, tuple[Any, CallReport]] = {}

    def run(self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        observer = self.observer
        with observer.call(operator.name) if observer else nullcontext() as mark:
            call = _DirectCall(self, operator, bodies, mark)
            uncached = nullcontext if self.reason else torch_private.without_autocast_cache
            try:
                with self._running(call), uncached():
                    results = call.run(*args)
                if self._terms:
                    skipped = [*self.skipped] if self.saw_all else None
                    captures = call.captures.tensors
                    self._terms.ran(CallOutcome(mark, operator, args, captures, skipped))
                if not self.reason:
                    with self._or_hand_back(), observer.hidden() if observer else nullcontext():
                        variant, tape = call.alone(args, results)
                        found = self.handover.finish(results, variant, tape, self._terms)
                        self._report(call, CallReport("core", "", *found, variant.graphs))
            finally:
                if observer:
                    handed_back = CallReport("autograd", self.reason)
                    for each, report in self._reports.values():
                        observer.report(each, handed_back if self.reason else report)
        return results

    def apply(self, operator: ControlOp, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        """A call inside a body: one entry on that body's tape."""
        observer, tape = self.observer if operator.is_call else None, self.writer.tape
        with observer.call(operator.name) if observer else nullcontext(self.mark) as mark:
            call, before = _DirectCall(self, operator, bodies, mark), self.handover.bytes
            # There is no tape in a loop's test. Under vmap, the operators go on the outer tape.
            taping = call.taping = tape is not None and not torch_private.is_transforming()
            with self._running(call):
                results = self.writer.watch(None if taping else tape, call.run, args)
            if tape and taping and not self.reason:
                with self._or_hand_back():
                    call.note_on(tape, args, results)
                    if observer:
                        held = self.handover.bytes - before
                        graphs = call.alone(args, results)[0].graphs
                        self._report(call, CallReport("core", residual_bytes=held, graphs=graphs))
        self.saw_all &= not self.reason
        return results

    @contextmanager
    def _running(self, call: "_DirectCall") -> Iterator[None]:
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

    def _report(self, call: "_DirectCall", report: CallReport) -> None:
        """Reports wait until the outermost call ends: until then it may be handed back."""
        if self.observer and call.operator.is_call:
            self._reports[id(call.mark)] = call.mark, report


class _DirectCall:
    """One call, outermost or not. It runs the operator, and tapes each run of a body."""

    def __init__(
        self, outermost: OutermostCall, operator: ControlOp, bodies: Sequence[Body], mark: Any
    ) -> None:
        self.operator = operator
        self.mark = mark
        self._outermost = outermost
        self._bodies = bodies
        self.taping = True
        self.captures = Captures()
        self._frames: list[DirectFrame] = []
        self._runs: list[Counter[Variant]] = [Counter() for _ in bodies]
        self._ways: set[Any] = set()
        self._iterations = 0
        self._names: list[str] = []
        if outermost.observer:
            sources = [function_name(body.source) for body in bodies]
            self._names = bodies[-1].parameters() if operator.is_loop else sources

    def run(self, *args: Any) -> list[Any]:
        blocks: list[Any] = [partial(self._run_body, p) for p in range(len(self._bodies))]
        if self.operator.tests:
            blocks[0] = self._run_test
        results = list(self.operator.run(blocks, *args))
        if self.operator.selectors or not self._iterations:
            self._outermost.skipped[self.operator] = None
        return results

    def _run_test(self, *inputs: Any) -> Any:
        """The test has no backward. It is taped once, for the text of the graph."""
        outermost, body = self._outermost, self._bodies[0]
        active = [*filter(requires_grad, (*inputs, *self.captures.tensors))]
        versions = [*map(torch_private.version, active)]
        if self._iterations or outermost.reason or not (outermost.observer and self.taping):
            results = body.call(*inputs)
        else:
            tape = Tape(inputs, self.captures)
            results = outermost.writer.watch(tape, body.call, inputs)
            with suppress(CaptureError):
                self._runs[0][variant_of(tape, results, body, outermost.policy)] += 1
        if versions != [*map(torch_private.version, active)]:
            outermost.reason = outermost.reason or WRITE_IN_A_TEST
        return results

    def _run_body(self, position: int, *inputs: Any) -> Any:
        observer = self._outermost.observer
        index = self._iterations if self.operator.is_loop else position
        self._iterations += 1
        scope = self.operator.scope(observer, index, self._names, inputs) if observer else None
        with scope or nullcontext(self.mark) as mark:
            return self._tape(position, inputs, mark)

    def _tape(self, position: int, inputs: Sequence[Any], scope: Any) -> Any:
        outermost, body, runs = self._outermost, self._bodies[position], self._runs[position]
        if outermost.reason or not self.taping:
            outermost.saw_all = False
            return body.call(*inputs)
        tape, writes = Tape(inputs, self.captures), outermost.handover.writes
        results = outermost.writer.watch(tape, body.call, inputs)
        outermost.reason = outermost.reason or outermost.writer.missed
        if outermost.reason:
            return results
        try:
            # A nested call's writes are not on this tape, so recomputing could miss them.
            policy = outermost.policy if outermost.handover.writes == writes else "save"
            variant = variant_of(tape, results, body, policy)
            if variant not in runs:
                self._admit(tape)
            self._frames.append(outermost.handover.add(variant, tape, scope, self.mark))
            runs[variant] += 1
        except CaptureError as error:
            outermost.reason = str(error)
        return results

    def _admit(self, tape: Tape) -> None:
        """Counts a new variant towards the limit, unless only its nested calls are new."""
        own = tuple(entry for entry in tape.entries if isinstance(entry[0], Overload))
        self._ways.add((own, len(self.captures.tensors)))
        if len(self._ways) > MOST_VARIANTS:
            raise CaptureError(f"its iterations differ in more than {MOST_VARIANTS} ways")

    def alone(self, args: Sequence[Any], results: Sequence[Any]) -> tuple[Variant, Tape]:
        """The block that holds just this call, and the tape that it is made from."""
        tape = Tape([], Captures())
        self.note_on(tape, args, results)
        return variant_of(tape, results, None, self._outermost.policy), tape

    def note_on(self, tape: Tape, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Writes the finished call on the tape of the block that holds it."""
        if not self._frames or not results:
            return
        operands = [*args, *self.captures.tensors]
        blocks = tuple(
            max(reversed(runs), key=runs.__getitem__).block if runs else body.name
            for body, runs in zip(self._bodies, self._runs, strict=True)
        )
        gives = tuple(map(requires_grad, results))
        needs = self._needs(len(operands) - self.operator.selectors, gives)
        differ = len({variant.outline for variant in self._runs[-1]}) > 1
        note = "iterations differ; this is the most frequent" if differ else ""
        call = NestedCall(self.operator, blocks, needs, gives, note)
        site = user_site() if self._outermost.observer else None
        references, types = tuple(map(tape.refer, operands)), tuple(map(input_key, results))
        tape.entries.append((call, references, (), GRAD_ON, len(results) + 1, site, types))
        tape.marks.append(self.mark)
        for result in results:
            # A result that the tape knows already keeps its slot, and so its history.
            if isinstance(result, Tensor):
                tape.slots.setdefault(id(result), len(tape.items))
            tape.items.append(result)
        tape.items.append(self.operator.residuals_of(self._frames))

    def _needs(self, count: int, gives: Mask) -> Mask:
        """Which inputs of the blocks need a gradient: those to which any variant hands one, and
        the carries whose last value requires one."""
        carries = self.operator.carries
        needs = [*gives[:carries], *[False] * (count - carries)]
        for runs in self._runs[self.operator.tests :]:
            for variant in runs:
                for position in variant.derivative.receivers:
                    needs[position] = True
        return tuple(needs)
