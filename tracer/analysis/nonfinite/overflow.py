"""Finds overflows that never show as NaN or inf, because a later operator turns them into 0."""

from dataclasses import replace

import numpy as np

from ...store import NONE, StepFlag
from ..blame import blame, context
from ..explain import families
from ..explain.arithmetic import worked
from ..explain.chain import Hop, Lead, follow, links
from ..explain.sources import Source
from ..finding import Finding
from ..flow import Flow, has
from .births import Cause, cause_of, overflow_remedy, reads_huge
from .symptoms import Scaler
from .trails import element_rows

_SATURATING = {"tanh", "sigmoid", "atan", "erf"}
_NORMALISING = {"native_layer_norm", "native_group_norm", "native_batch_norm"}
_TRIES = 3
"""How many times the same line is looked at."""


def find_silent_overflows(flow: Flow) -> list[Finding]:
    return _absorbed_infs(flow) + _overflowed_variances(flow)


def _overflowed_variances(flow: Flow) -> list[Finding]:
    """A fused normalisation shows no inf, but its last output, 1 ÷ sqrt(variance), is 0."""
    lowest = flow.contents.minimum[flow.values.content[flow.operands.value]]
    is_last = np.diff(flow.operands.step, append=len(flow.steps)) != 0
    steps = flow.steps_with(is_last & flow.is_output & (lowest == 0)) & flow.steps_of(_NORMALISING)
    findings: dict[int, Finding] = {}
    for step in np.flatnonzero(steps).tolist():
        operand, line = flow.inputs(step)[0], int(flow.steps.stack[step])
        if line in findings or flow.nonfinite[operand] or not reads_huge(flow, [operand], operand):
            continue
        if len(flow.recording.backward_scopes(step)):
            blamed, hops = blame(flow, step), list(follow(flow, Lead(operand)))
            message = (
                f"the variance in {blamed.subject} overflows {flow.type(operand).dtype}, so its "
                "input is lost and a gradient is silently zero"
            )
            findings[line] = replace(
                blamed.finding("nonfinite", "error", message),
                remedy=overflow_remedy(flow.family(step)),
                evidence=tuple(context(flow, step)),
                chain=tuple(links(hops)),
            )
    return list(findings.values())


def _absorbed_infs(flow: Flow) -> list[Finding]:
    if not (flow.infs > 0).any():
        return []
    reads_inf = flow.steps_with((flow.infs[flow.operands.value] > 0) & ~flow.is_output)
    makes_nan = flow.steps_with((flow.nans[flow.operands.value] > 0) & flow.is_output)
    absorbing = flow.steps_of({"div", "reciprocal", "rsqrt", "pow", *_SATURATING})
    scaler = Scaler(flow)
    tries: dict[tuple[int, int], int] = {}
    findings: dict[object, Finding] = {}
    for step in np.flatnonzero(reads_inf & absorbing & ~makes_nan).tolist():
        line = (int(flow.steps.op[step]), int(flow.steps.stack[step]))
        if tries.get(line, 0) == _TRIES or not _bears_on_a_gradient(flow, step, scaler):
            continue
        tries[line] = tries.get(line, 0) + 1
        if finding := _examine(flow, step):
            findings.setdefault((finding.op, finding.site), finding)
    return list(findings.values())


def _bears_on_a_gradient(flow: Flow, step: int, scaler: Scaler) -> bool:
    flags = flow.steps.flags[step]
    if has(flags, StepFlag.BACKWARD):
        return not scaler.skipped(step)
    if has(flags, StepFlag.DIFFERENTIABLE):
        return len(flow.recording.backward_scopes(step)) > 0
    # Clipping divides by the gradients' norm, which is a single number.
    return not scaler.present and len(flow.passes) > 0 and flow.type(flow.inputs(step)[0]).size == 1


def _examine(flow: Flow, step: int) -> Finding | None:
    absorbed = _absorbed(flow, step)
    if absorbed is None:
        return None
    hop, source = absorbed
    hops = [hop, *follow(flow, Lead(source.value, source.element(0, np.empty(()))))]
    birth = hops[-1]
    if not birth.is_inf or cause_of(birth) != Cause.OVERFLOW or not _loses_a_gradient(hop, birth):
        return None
    blamed, there = blame(flow, birth.step), blame(flow, step)
    dtype = flow.type(birth.value).dtype
    message = (
        f"{worked(blamed.subject, birth.arithmetic)} overflows {dtype}; "
        f"{there.subject} turns the inf into {hop.word}, so a gradient is silently zero"
    )
    return replace(
        blamed.finding("nonfinite", "error", message),
        remedy=overflow_remedy(flow.family(blamed.forward)),
        evidence=(*element_rows(flow, birth, blamed), *context(flow, birth.step)),
        related=(there.place(f"the inf disappears here ({hop.arithmetic} = {hop.word})"),),
        chain=tuple(links(hops)),
    )


def _absorbed(flow: Flow, step: int) -> tuple[Hop, Source] | None:
    """An element of the result that is finite although the step divided by an inf there."""
    for value in flow.outputs(step):
        call = Hop(flow, Lead(value)).call
        name = families.DIVISORS.get(call.family, "self")
        operand = call.tensors().get(name, NONE)
        result, read = flow.array(value), None if operand == NONE else flow.array(operand)
        if (
            result is None
            or read is None
            or not (marks := np.isinf(read) & np.isfinite(result)).any()
        ):
            continue
        element = tuple(map(int, np.unravel_index(marks.argmax(), marks.shape)))
        hop = Hop(flow, Lead(value, element))
        if hop.reading.kind == "pointwise":
            return hop, next(source for source in hop.reading.sources if source.name == name)
    return None


def _loses_a_gradient(absorbing: Hop, birth: Hop) -> bool:
    flow = birth.flow
    born = flow.steps.flags[birth.step]
    if has(flow.steps.flags[absorbing.step], StepFlag.BACKWARD):
        # PyTorch's formulas count on 1 ÷ (1 + exp(x)) being 0, and on 0 ÷ inf.
        inside_formula = has(born, StepFlag.BACKWARD) and birth.call.family != "exp"
        return inside_formula and (absorbing.call.family != "div" or absorbing.operand("self") != 0)
    if has(flow.steps.flags[absorbing.step], StepFlag.DIFFERENTIABLE):
        # A mask of very low numbers may well overflow when it is added, scaled or cast.
        masks = birth.call.family in ("add", "sub") or not has(born, StepFlag.DIFFERENTIABLE)
        return not (masks and absorbing.call.family in _SATURATING)
    return _reads_a_gradient(flow, birth)


def _reads_a_gradient(flow: Flow, birth: Hop) -> bool:
    """Whether the overflow is in a norm of gradients, or in the norm of such norms."""
    for hop in follow(flow, Lead(birth.call.inputs[0])) if birth.call.inputs else ():
        if hop.step == NONE or has(flow.steps.flags[hop.step], StepFlag.DIFFERENTIABLE):
            return False
        if has(flow.steps.flags[hop.step], StepFlag.BACKWARD):
            return True
    return False
