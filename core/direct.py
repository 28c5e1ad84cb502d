"""A direct call of an operator. The bodies run for real, once, while eager autograd records too.

If every run was captured cleanly, core's `df` takes over the results and eager's graph is dropped.
If not, eager's results are returned as they are. Either way nothing runs twice.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .errors import CaptureError, user_site
from .function import take_over
from .lifting import CallGraphs
from .names import name_inputs
from .observer import CallReport, Observer, Residuals
from .operators.base import Body, Operator
from .replay import Context, Frame
from .rewrite import NestedCall, to_block
from .rules import rules_in_force
from .tape import GRAD_ON, Captures, Overload, Tape, Watcher, input_key
from .trees import function_name
from .variants import Variant, variant_for

MOST_VARIANTS = 64
"""Each variant is differentiated and compiled. Beyond this many, eager autograd is quicker."""

_HOOKED = "it puts a hook on a tensor, or retains its gradient"


class Session:
    """An outermost call, with all the calls inside it."""

    def __init__(self, observer: Observer | None, reason: str) -> None:
        self.observer = observer
        self.reason = reason
        """Why autograd keeps the call. Once there is one, nothing more is captured."""
        self.policy: Residuals = observer.residuals if observer else "save"
        self.watcher = Watcher(sites=bool(observer), mark=observer.mark if observer else None)
        self.residuals = _Residuals()
        self.made: list[Tensor] = []
        """The tensors that bodies took or made, and that require a gradient."""
        self.writes = 0
        self.reports: list[tuple[Any, CallReport]] = []
        self.mark: Any = None
        """Of the innermost open call."""

    def outermost(
        self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]
    ) -> list[Any]:
        observer, report = self.observer, CallReport("autograd")
        with observer.call(operator.name) if observer else nullcontext() as mark:
            try:
                with torch_private.without_autocast_cache():
                    results, root = self._run_outermost(_Call(self, operator, bodies, mark), args)
                if root and not self.reason:
                    with observer.hidden() if observer else nullcontext():
                        report = self._take_over(results, *root)
            except BaseException:
                self.reason = self.reason or "it raised an exception"
                raise
            finally:
                if observer:
                    self._report([*self.reports, (mark, report)], observer)
        return results

    def apply(self, operator: Operator, bodies: Sequence[Body], args: Sequence[Any]) -> list[Any]:
        """A call inside a body: one entry on that body's tape."""
        observer, tape = self.observer if operator.is_call else None, self.watcher.tape
        with observer.call(operator.name) if observer else nullcontext(self.mark) as mark:
            call, report = _Call(self, operator, bodies, mark), CallReport("autograd", "it raised")
            if tape is None or torch_private.is_transforming():
                # In a loop's test nothing is captured. Under vmap, the outer body takes the operators.
                call.capturing = False
                report = CallReport("autograd", "it runs in a loop's test or under a transform")
            try:
                before = self.residuals.bytes
                results = self.watcher.watch(None if call.capturing else tape, call.run, args)
                if tape and call.capturing and not self.reason:
                    self._attempt(call.note_on, tape, args, results)
                    if observer and (root := self._attempt(self._alone, call, args, results)):
                        held = self.residuals.bytes - before
                        report = CallReport("core", residual_bytes=held, graphs=_graphs(root[0]))
            finally:
                if observer:
                    self.reports.append((mark, report))
        return results

    def _run_outermost(self, call: "_Call", args: Sequence[Any]) -> tuple[list[Any], Any]:
        results = call.run(*args)
        return results, None if self.reason else self._attempt(self._alone, call, args, results)

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except CaptureError as error:
            self.reason = self.reason or str(error)
            return None

    def _alone(self, call: "_Call", args: Sequence[Any], results: Sequence[Any]) -> Any:
        """The block that holds just this call, and the tape that it is made from."""
        tape = Tape([], Captures())
        call.note_on(tape, args, results)
        return self.variant(tape, (), results, None, self.policy), tape

    def variant(
        self, tape: Tape, key: Any, results: Sequence[Any], body: Body | None, policy: Residuals
    ) -> Variant:
        outputs = tuple(map(tape.refer, results))
        name = function_name(body.source) if body else "forward"

        def make() -> Variant:
            captured = to_block(tape, outputs, name)
            name_inputs(captured.block, body, tape)
            return Variant(captured, tape, policy)

        key = tuple(tape.entries), outputs, key, tape.captures.key, name, policy, rules_in_force()
        return variant_for(key, make)

    def _take_over(self, results: list[Any], variant: Variant, tape: Tape) -> CallReport:
        """Replaces the results that require a gradient."""
        frame = Frame(variant, self.residuals.add(variant, tape), tape.marks, None, None)
        outer = tape.captures.tensors
        tape.items.clear()
        self.reason = self.residuals.why_spoiled() or self._why_exposed(results, outer)
        if self.reason:
            return CallReport("autograd")
        gradients = variant.derivative.backward.outputs
        receivers = [position for position, gradient in enumerate(gradients) if gradient]
        inputs = [outer[position] for position in receivers]
        # A result that is an input, or a view of one, is already tied to it.
        memory = {*map(torch_private.storage_id, outer)}
        taken = {
            id(result): position
            for position, result in reversed(list(enumerate(results)))
            if isinstance(result, Tensor)
            and result.requires_grad
            and torch_private.storage_id(result) not in memory
        }
        held = self.residuals.bytes_outside(memory) if self.observer else 0
        report = CallReport("core", residual_bytes=held, graphs=_graphs(variant))
        if not taken or not inputs:
            return report
        places, tensors, rest = self.residuals.split()
        backward = partial(
            _backward, frame, [*taken.values()], receivers, places, rest, self.observer
        )
        outputs = [results[position] for position in taken.values()]
        active = (position for position, tensor in enumerate(tensors) if tensor.requires_grad)
        aliases = take_over(inputs, outputs, tensors, active, backward)
        by_id = dict(zip(taken, aliases, strict=True))
        results[:] = [by_id.get(id(result), result) for result in results]
        return replace(report, node=aliases[0].grad_fn, inputs=inputs)

    def _why_exposed(self, results: Sequence[Any], outer: Sequence[Tensor]) -> str:
        """Whether the user can tell which graph runs: by a hook, or by a tensor that was kept."""
        outside = {*map(id, outer)}
        made = [t for key, t in {id(t): t for t in self.made}.items() if key not in outside]
        self.made.clear()
        if any(map(torch_private.has_hooks, made)):
            return _HOOKED
        ours = Counter(map(id, (*results, *self.residuals.items)))
        for tensor in made:
            # Three references are `made`, `tensor` and the argument.
            others = sys.getrefcount(tensor) - 3 - ours.get(id(tensor), 0)
            if others > 0 and others > torch_private.held_by_torch(tensor):
                return "a tensor that it made is kept outside it, and may be asked for its gradient"
        return ""

    def _report(self, reports: Sequence[tuple[Any, CallReport]], observer: Observer) -> None:
        for mark, report in reports:
            observer.report(mark, CallReport("autograd", self.reason) if self.reason else report)


def _graphs(variant: Variant) -> CallGraphs:
    return CallGraphs(variant.block, variant.mask, variant.residuals)


def _backward(
    frame: Frame,
    given: Sequence[int],
    receivers: Sequence[int],
    places: Sequence[int],
    rest: Sequence[Any],
    observer: Observer | None,
    cotangents: Sequence[Any],
    vjps: dict[int, Tensor],
    saved: Sequence[Any],
) -> list[Any]:
    residuals = list(rest)
    for place, tensor in zip(places, saved, strict=True):
        residuals[place] = tensor
    residuals[0] = Context(residuals, {places[p]: vjp for p, vjp in vjps.items()}, observer)
    try:
        gradients = residuals[0].backward(frame, dict(zip(given, cotangents, strict=True)))
    finally:
        residuals.clear()
    return [gradients[position] for position in receivers]


class _Residuals:
    """What all the frames of a session saved, each thing once. The first place is the context's."""

    def __init__(self) -> None:
        self.items: list[Any] = [None]
        self.places: dict[int, int] = {}
        self.versions: dict[int, int] = {}
        self.written: set[int] = set()
        """The memory of the outer tensors that a body wrote to."""
        self.sizes: dict[int, int] = {}
        self.bytes = 0

    def add(self, variant: Variant, tape: Tape) -> list[int]:
        places = []
        for slot in variant.saved_slots:
            item = None if slot is None else tape[slot]
            place = 0 if slot is None else self.places.get(id(item))
            if place is None:
                place = self.places[id(item)] = len(self.items)
                self.items.append(item)
                if isinstance(item, Tensor):
                    self.versions[place] = torch_private.version(item)
            places.append(place)
        return places

    def measure(self, places: Sequence[int], outer: Sequence[Tensor]) -> None:
        """Counts the memory that these residuals hold, besides that of the outer tensors."""
        memory = {*map(torch_private.storage_id, outer)}
        for tensor in (self.items[place] for place in places if place in self.versions):
            key = torch_private.storage_id(tensor)
            if key not in self.sizes and key not in memory:
                self.sizes[key] = tensor.untyped_storage().nbytes()
                self.bytes += self.sizes[key]

    def bytes_outside(self, memory: set[int]) -> int:
        return sum(size for key, size in self.sizes.items() if key not in memory)

    def why_spoiled(self) -> str:
        for place, version in self.versions.items():
            tensor = self.items[place]
            if torch_private.version(tensor) != version or (
                self.written and torch_private.storage_id(tensor) in self.written
            ):
                return "it writes to a tensor that its backward needs"
            if tensor.is_inference():
                return "its backward needs a tensor from inference mode"
        return ""

    def split(self) -> tuple[list[int], list[Tensor], list[Any]]:
        """The places of the tensors, the tensors, and the items without them."""
        rest = [None if place in self.versions else item for place, item in enumerate(self.items)]
        return list(self.versions), [self.items[place] for place in self.versions], rest


class _Call:
    """One call, outermost or not. It runs the operator, and captures each run of a body."""

    def __init__(
        self, session: Session, operator: Operator, bodies: Sequence[Body], mark: Any
    ) -> None:
        self.session = session
        self.operator = operator
        self.bodies = bodies
        self.mark = mark
        self.capturing = True
        self.captures = Captures()
        self.frames: list[Frame] = []
        self.runs: list[Counter[Variant]] = [Counter() for _ in bodies]
        self.shapes: set[Any] = set()
        self.iterations = 0
        self.names: list[str] = []
        if session.observer:
            sources = [function_name(body.source) for body in bodies]
            self.names = bodies[-1].parameters() if operator.is_loop else sources

    def run(self, *args: Any) -> list[Any]:
        session, operator = self.session, self.operator
        blocks = [partial(self._run_body, position) for position in range(len(self.bodies))]
        if operator.tests:
            # The test has no backward. It is captured once, for the text of the graph.
            blocks[0] = self._run_test if session.observer else self.bodies[0].call
        outer, session.mark = session.mark, self.mark
        try:
            return list(operator.run(blocks, *args))
        finally:
            session.mark = outer

    def _run_test(self, *inputs: Any) -> Any:
        session, body = self.session, self.bodies[0]
        if self.iterations or session.reason or not self.capturing:
            return body.call(*inputs)
        tape = Tape(inputs, self.captures)
        key = tuple(map(input_key, inputs))
        results = session.watcher.watch(tape, body.call, inputs)
        try:
            self.runs[0][session.variant(tape, key, results, body, session.policy)] += 1
        except CaptureError:
            pass  # the text says that it is missing
        return results

    def _run_body(self, position: int, *inputs: Any) -> Any:
        observer = self.session.observer
        index = self.iterations if self.operator.is_loop else position
        self.iterations += 1
        scope = observer and self.operator.scope(observer, index, self.names, inputs)
        if scope is None:
            return self._capture(position, inputs, self.mark)
        with scope as mark:
            return self._capture(position, inputs, mark)

    def _capture(self, position: int, inputs: Sequence[Any], scope: Any) -> Any:
        session, body = self.session, self.bodies[position]
        if session.reason or not self.capturing:
            return body.call(*inputs)
        tape, writes = Tape(inputs, self.captures), session.writes
        key = tuple(map(input_key, inputs))
        results = session.watcher.watch(tape, body.call, inputs)
        if session.reason:
            return results
        try:
            # What a nested call wrote to is not on this tape, so nothing here can be run again.
            policy = session.policy if session.writes == writes else "save"
            variant = session.variant(tape, key, results, body, policy)
            variant.check(tape)
            if variant not in self.runs[position]:
                self._admit(tape)
            saved = session.residuals.add(variant, tape)
        except CaptureError as error:
            session.reason = str(error)
            return results
        self.runs[position][variant] += 1
        self.frames.append(Frame(variant, saved, tape.marks, scope, self.mark))
        session.made += [t for t in tape.items if isinstance(t, Tensor) and t.requires_grad]
        for slot in variant.captured.written:
            session.writes += 1
            session.residuals.written.add(torch_private.storage_id(tape[slot]))
        if session.observer:
            session.residuals.measure(saved, self.captures.tensors)
        return results

    def _admit(self, tape: Tape) -> None:
        """The checks that are too slow for every iteration, made on each new variant."""
        own = tuple(entry for entry in tape.entries if isinstance(entry[0], Overload))
        self.shapes.add((own, len(self.captures.tensors)))
        if len(self.shapes) > MOST_VARIANTS:
            raise CaptureError(f"its iterations differ in more than {MOST_VARIANTS} ways")
        for item in tape.items[tape.parameters :]:
            if isinstance(item, Tensor) and torch_private.has_hooks(item, on_its_node=True):
                raise CaptureError(_HOOKED)

    def note_on(self, tape: Tape, args: Sequence[Any], results: Sequence[Any]) -> None:
        """Writes the finished call on the tape of the block that holds it."""
        if not self.frames or not results:
            return
        operator, operands = self.operator, [*args, *self.captures.tensors]
        inputs = operands[operator.selectors :]
        needs = [
            isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())
            for item in inputs[: operator.carries]
        ] + [False] * (len(inputs) - operator.carries)
        for runs in self.runs[operator.tests :]:
            for variant in runs:
                for position, gradient in enumerate(variant.derivative.backward.outputs):
                    needs[position] |= gradient is not None
        gives = tuple(isinstance(result, Tensor) and result.requires_grad for result in results)
        blocks = tuple(
            max(reversed(runs), key=runs.__getitem__).block if runs else function_name(body.source)
            for body, runs in zip(self.bodies, self.runs, strict=True)
        )
        differ = len({variant.outline for variant in self.runs[-1]}) > 1
        note = "iterations differ; this is the most frequent" if differ else ""
        call = NestedCall(operator, blocks, tuple(needs), gives, note)
        site = user_site() if self.session.observer else None
        references = tuple(map(tape.refer, operands))
        types = tuple(map(input_key, results))
        tape.entries.append((call, references, (), GRAD_ON, len(results) + 1, site, types))
        tape.marks.append(self.mark)
        for result in results:
            # A result that the tape knows already keeps its slot, and so its history.
            tape.slots.setdefault(id(result), len(tape.items))
            tape.items.append(result)
        tape.items.append(operator.tape_of(self.frames))
