"""Follows each NaN or inf that did harm back to its birth."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

import numpy as np

from ...store import NONE, Column, Role, ScopeKind, StepFlag
from ..blame import Blame, blame, context, operator_name, training_row
from ..explain import families
from ..explain.arithmetic import spell, worked
from ..explain.chain import Hop, Lead, follow, links, nonfinite_leads
from ..finding import Finding, Place
from ..flow import Flow, has
from . import births
from .births import Cause, cause_of
from .symptoms import Scaler, Symptom, symptoms

_VISITS = 3
"""How many of a value's elements are followed. A bound keeps the search linear."""
_SELECTIONS = {"where", "masked_fill", "nan_to_num", "index", "masked_select", "select", "slice"}
_SELECTIONS |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "index_put", "nansum"}
_LONGEST_ZERO_TRAIL = 200


def find_nonfinite(flow: Flow) -> list[Finding]:
    if not flow.nonfinite.any():
        return []
    return _Search(flow).run()


class _Search:
    """Once weights are NaN, all that follows is too. So a pass is looked at only while it holds a
    birth at a line and operator that has not been seen on the way from an earlier symptom."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.scaler = Scaler(flow)
        self.births = _birth_steps(flow)
        self.seen: set[tuple[int, int]] = set()
        self.visits: Counter[int] = Counter()
        self.followed: set[tuple[int, object]] = set()
        self.findings: dict[object, Finding] = {}
        self.overflowed = False

    def run(self) -> list[Finding]:
        start = 0
        for time, group in groupby(symptoms(self.flow), key=lambda symptom: symptom.time):
            steps = self.births[self.births.searchsorted(start) : self.births.searchsorted(time)]
            unseen = {self._signature(step) for step in steps.tolist()} - self.seen
            start = time
            for symptom in group:
                if not unseen and self._has_error() and symptom.role != "raise":
                    break
                self._explain(symptom, unseen)
                if self.scaler.skipped(time):
                    break
            if self._has_error() or not self.scaler.skipped(time):
                self.seen.update(self._signature(step) for step in steps.tolist())
        return list(self.findings.values())

    def _has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings.values())

    def _signature(self, step: int) -> tuple[int, int]:
        steps = self.flow.steps
        forward = step if steps.origin[step] == NONE else steps.origin[step]
        return int(steps.op[forward]), int(steps.stack[forward])

    def _explain(self, symptom: Symptom, unseen: set[tuple[int, int]]) -> None:
        pending: list[tuple[list[Hop], int, Lead]] = [
            ([], 0, lead) for lead in _starts(self.flow, symptom.value)
        ]
        while pending:
            trunk, length, lead = pending.pop()
            branch, complete = self._walk(lead)
            if complete:
                self._add(symptom, trunk[:length] + branch)
            unseen -= {self._signature(hop.step) for hop in branch if hop.step != NONE}
            if not unseen:
                return
            if not trunk:
                # The terms of a loss can each have a cause of their own.
                forks = [(n, hop) for n, hop in enumerate(branch) if _is_scalar_sum(hop)]
                others = [(n, other) for n, hop in forks for other in nonfinite_leads(hop)[0][1:]]
                pending += [(branch, n + 1, other) for n, other in others]

    def _walk(self, lead: Lead) -> tuple[list[Hop], bool]:
        """The way to a birth, and whether it got there without joining an earlier way."""
        hops = []
        for hop in follow(self.flow, lead):
            if (hop.value, hop.element) in self.followed or self.visits[hop.value] >= _VISITS:
                return hops, False
            self.followed.add((hop.value, hop.element))
            self.visits[hop.value] += 1
            hops.append(hop)
        return hops, True

    def _add(self, symptom: Symptom, hops: list[Hop]) -> None:
        culprit = _culprit(hops)
        cause = cause_of(hops[culprit])
        skipped = self.scaler.skipped(symptom.time)
        if skipped and _is_from_scaling(self.flow, hops, cause):
            return
        # Where numbers have grown that large, more overflows follow from the first.
        if cause == Cause.OVERFLOW and self.overflowed:
            return
        finding = _finding(self.flow, symptom, hops, culprit, cause)
        if symptom.role == "result":
            finding = replace(finding, kind="nan_result", severity="note")
        elif skipped and self.scaler.recovered(symptom.time):
            message = f"{finding.message}; GradScaler skipped that step, and training went on"
            finding = replace(finding, kind="skipped_step", severity="note", message=message)
        else:
            self.overflowed |= cause == Cause.OVERFLOW
        self.findings.setdefault((finding.kind, finding.op, finding.site), finding)


def _birth_steps(flow: Flow) -> Column:
    """The steps that certainly made a NaN or inf, leaving out those that write a mask."""
    born = np.zeros(len(flow.steps), bool)
    # Whatever a collective's buffers held, what it brings may be new.
    brings = flow.steps_of(flow.collectives)
    for made, read in ((flow.nans > 0, flow.nans > 0), (flow.infs > 0, flow.nonfinite)):
        makes = flow.steps_with(made[flow.operands.value] & flow.is_output)
        born |= makes & (brings | ~flow.steps_with(read[flow.operands.value] & ~flow.is_output))
    return np.flatnonzero(born & ~flow.steps_of(families.CONSTANTS))


def _starts(flow: Flow, value: int) -> list[Lead]:
    """The last NaN or inf, then the first: the ends of a tensor often have different causes."""
    array = flow.array(value)
    if array is None or array.size == 1:
        return [Lead(value)]
    last = array.size - 1 - (~np.isfinite(array)).reshape(-1)[::-1].argmax()
    return [Lead(value, tuple(map(int, np.unravel_index(last, array.shape)))), Lead(value)]


def _is_scalar_sum(hop: Hop) -> bool:
    return hop.step != NONE and not hop.element and hop.flow.family(hop.step) in ("add", "sub")


def _birth(hops: list[Hop]) -> int:
    """The last hop that a step made."""
    return len(hops) - 1 - (hops[-1].step == NONE and len(hops) > 1)


def _culprit(hops: list[Hop]) -> int:
    """The birth of the inf behind a NaN, unless that inf is a mask; then the NaN's own birth."""
    last = len(hops) - 1
    nans = [n for n, hop in enumerate(hops) if hop.is_nan]
    return nans[-1] if nans and nans[-1] != last and births.is_mask(hops[last]) else last


def _is_from_scaling(flow: Flow, hops: list[Hop], cause: Cause) -> bool:
    """Whether a smaller loss scale would mend it, or the script wrote the inf there itself."""
    birth = hops[-1]
    from_elsewhere = birth.step == NONE or cause == Cause.OTHER_PROCESS
    if from_elsewhere or (cause == Cause.CONSTANT and birth.is_inf):
        return True
    in_backward = has(flow.steps.flags[birth.step], StepFlag.BACKWARD)
    return cause in (Cause.OVERFLOW, Cause.UNKNOWN) and (in_backward or len(hops) == 1)


def _finding(flow: Flow, symptom: Symptom, hops: list[Hop], culprit: int, cause: Cause) -> Finding:
    birth = hops[culprit]
    step = birth.step if birth.step != NONE else hops[_birth(hops)].step
    reached = symptom.label(flow)
    if step == NONE:
        message = f"{birth.word} reaches {reached} from outside the recording"
        return Finding("nonfinite", "error", message, chain=tuple(links(hops)))
    blamed = blame(flow, step)
    related = []
    message = _birth_text(flow, birth, blamed, cause)
    if cause == Cause.OTHER_PROCESS:
        word = next(hop.word for hop in hops[::-1] if hop.word)
        message = f"{word} comes from another process through {operator_name(flow, step)}"
        if "inf" in word and "reduce" in flow.op(step):
            message += f", or from a sum that overflows {flow.type(birth.value).dtype} there,"
    turned = next((hop for hop in reversed(hops[:culprit]) if hop.is_nan), None)
    if birth.is_inf and turned:
        there = blame(flow, turned.step)
        message += f"; it turns into NaN in {worked(there.subject, turned.arithmetic)}"
        if there.forward != blamed.forward:
            related.append(there.place("it turns into NaN here"))
    elif cause == Cause.OVERFLOW:
        message += ","
    if culprit < len(hops) - 1 and (mask := hops[_birth(hops)]).step != step:
        related.append(blame(flow, mask.step).place(f"the {mask.word} was written here"))
    if hider := _hider(flow, hops):
        related.append(hider)
    remedy = births.remedy_for(birth, flow.family(blamed.forward), cause, hider is not None)
    if cause == Cause.OUTSIDE and len(flow.gaps) and flow.gaps[0] < step and birth.step == NONE:
        remedy = "It may have been born in the steps that were not recorded: record those, with "
        remedy += "--stop-on nonfinite or --passes."
    evidence = [*element_rows(flow, birth, blamed), *context(flow, step)]
    if cause == Cause.OVERFLOW and (losses := _growing_losses(flow, step)):
        evidence.append(("last losses", losses))
        remedy = births.DIVERGED
    if any(hop.number is None and not flow.is_collective(hop.step) for hop in hops):
        evidence.append(("not kept", "some elements, so there whole tensors were followed"))
    return replace(
        blamed.finding("nonfinite", "error", f"{message} and reaches {reached}"),
        remedy=remedy,
        evidence=tuple(evidence),
        related=tuple(related),
        chain=tuple(links(hops)),
    )


def _birth_text(flow: Flow, birth: Hop, blamed: Blame, cause: Cause) -> str:
    if cause == Cause.OUTSIDE:
        name = flow.name(birth.value)
        return f"{birth.word} comes in with {f'`{name}`' if name else 'the data'}"
    if cause == Cause.UNINITIALISED:
        return f"uninitialised memory from {blamed.subject} is read"
    verb = "is written by" if cause == Cause.CONSTANT else "is born in"
    text = f"{birth.word} {verb} {worked(blamed.subject, birth.arithmetic)}"
    if cause == Cause.OVERFLOW:
        text += f", which overflows {flow.type(birth.value).dtype}"
    return text


def element_rows(flow: Flow, birth: Hop, blamed: Blame) -> list[tuple[str, str]]:
    """The element at which it was born, and for a backward, what the forward did there."""
    rows = []
    shape = flow.type(birth.value).shape
    if birth.element is not None and birth.step != NONE:
        label = f"element {list(birth.element)}" if birth.element else "value"
        rows.append((label, f"{birth.arithmetic} = {birth.word}".removeprefix(" = ")))
    if birth.step != NONE and flow.type(birth.value).size > 1 and flow.nans[birth.value] != NONE:
        counts = ((flow.nans[birth.value], "NaN"), (flow.infs[birth.value], "inf"))
        told = " and ".join(f"{count} {word}" for count, word in counts if count)
        rows.append(("result", f"{told} among {flow.type(birth.value).size}, shape {list(shape)}"))
    outputs = flow.outputs(blamed.forward)
    if blamed.forward != blamed.step and outputs and flow.type(outputs[0]).shape == shape:
        forward = Hop(flow, Lead(outputs[0], birth.element))
        if forward.reading.kind == "pointwise" and forward.arithmetic:
            rows.append(("forward", f"{forward.arithmetic} = {forward.word}"))
    return rows


def _hider(flow: Flow, hops: list[Hop]) -> Place | None:
    """The operator that left this element out of the forward, and so gave it a zero cotangent."""
    in_backward = [hop for hop in hops if hop.step != NONE and flow.steps.origin[hop.step] != NONE]
    for lead in _zero_cotangents(flow, in_backward):
        for hop in islice(follow(flow, lead), _LONGEST_ZERO_TRAIL):
            origin = NONE if hop.step == NONE else int(flow.steps.origin[hop.step])
            if hop.number != 0 or not has(flow.steps.flags[hop.step], StepFlag.BACKWARD):
                break
            if origin != NONE and flow.family(origin) in _SELECTIONS:
                there = blame(flow, origin)
                name = operator_name(flow, origin)
                return there.place(f"{name} hides it in the forward, but not from the backward")
    return None


def _zero_cotangents(flow: Flow, hops: list[Hop]) -> Iterator[Lead]:
    """The zeros that the earliest backward steps of a chain were handed."""
    for hop in hops[::-1][:4]:
        scope = flow.steps.scope[hop.step]
        if flow.scopes.kind[scope] != ScopeKind.OPERATOR or hop.element is None:
            continue
        for port in flow.recording.ports(scope, Role.RECEIVED):
            cotangent = flow.array(port.value)
            same_shape = cotangent is not None and cotangent.shape == flow.type(hop.value).shape
            if cotangent is not None and same_shape and cotangent[hop.element] == 0:
                yield Lead(port.value, hop.element)
        if hop.reading.kind == "product":
            yield from (lead for lead in hop.leads_to(lambda part: part == 0)[-1:])


def _growing_losses(flow: Flow, step: int) -> str:
    """The losses before a step, if they grew a thousandfold."""
    row = training_row(flow, step)
    losses = flow.recording.tables.training_steps.loss
    losses = losses if row == NONE else losses[:row]
    losses = np.abs(losses[np.isfinite(losses)])
    if len(losses) < 2 or losses[-1] <= 1e3 * max(losses[0], 1e-3):
        return ""
    return ", ".join(map(spell, losses[-4:]))
