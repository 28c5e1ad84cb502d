"""Finds overflows that never show as NaN or inf, because a later operator turns them into 0."""

from collections import Counter

import numpy as np

from ... import query
from ...store import NONE, StepFlag, Store
from ...store.elements import unrepeated
from ..blame import blame
from ..explain import families
from ..explain.call import Producer
from ..explain.chain import Hop, Lead, follow, links
from ..explain.rearranging import broadcast
from ..finding import Finding
from .births import Cause, cause_of, element_rows, overflow_remedy, reads_huge, worked
from .symptoms import Scaler

_SATURATING = {"tanh", "sigmoid", "atan", "erf"}
_NORMALISING = {"native_layer_norm", "native_group_norm", "native_batch_norm"}
_TRIES = 3
"""How many times the same line is looked at."""


def find_silent_overflows(recording: Store) -> list[Finding]:
    return _absorbed_infs(recording) + _overflowed_variances(recording)


def _overflowed_variances(recording: Store) -> list[Finding]:
    """A fused normalisation shows no inf, but its last output, 1 ÷ sqrt(variance), is 0."""
    steps, operands, values, _ = query.arrays_of(recording)
    is_last = operands.is_output & (np.diff(operands.step, append=len(steps)) != 0)
    suspects = steps.having(is_last & (values.minimum == 0)[operands.value])
    findings: dict[int, Finding] = {}
    for step in np.flatnonzero(suspects & steps.of(_NORMALISING)).tolist():
        operand, line = query.operands(recording, step).inputs[0], steps.line.item(step)
        if line in findings or values.nonfinite[operand] or not query.backwards_of(recording, step):
            continue
        if reads_huge(recording, [operand], operand):
            blamed, chain = blame(recording, step), links(list(follow(recording, Lead(operand))))
            message = (
                f"the variance in {blamed.label} overflows {recording.type(operand).dtype}, so its "
                "input is lost and a gradient is silently zero"
            )
            remedy = overflow_remedy(blamed.op)
            findings[line] = blamed.finding("nonfinite", "error", message, remedy, chain=chain)
    return list(findings.values())


def _absorbed_infs(recording: Store) -> list[Finding]:
    steps, _, values, _ = query.arrays_of(recording)
    if not values.inf.any():
        return []
    absorbing = steps.of({"div", "reciprocal", "rsqrt", "pow", *_SATURATING})
    absorbing &= steps.reading(values.inf) & ~steps.making(values.nan)
    scaler, tries, findings = Scaler(recording), Counter(), []
    for step in np.flatnonzero(absorbing).tolist():
        line = steps.op.item(step), steps.line.item(step)
        if tries[line] < _TRIES and _bears_on_a_gradient(recording, step, scaler):
            tries[line] += 1
            findings.append(_examine(recording, step))
    return list(filter(None, findings))


def _bears_on_a_gradient(recording: Store, step: int, scaler: Scaler) -> bool:
    if recording.has(step, StepFlag.BACKWARD):
        return not scaler.skipped(step)
    if recording.has(step, StepFlag.DIFFERENTIABLE):
        return bool(query.backwards_of(recording, step))
    # Clipping divides by the gradients' norm, which is a single number.
    is_single = recording.type(query.operands(recording, step).inputs[0]).size == 1
    return is_single and not scaler.present and len(query.passes(recording)) > 0


def _examine(recording: Store, step: int) -> Finding | None:
    if not (hops := _absorbed(recording, step)):
        return None
    hop, birth = hops[0], hops[-1]
    if not birth.is_inf or cause_of(birth) != Cause.OVERFLOW or not _loses_a_gradient(hop, birth):
        return None
    blamed, there = blame(recording, birth.step), blame(recording, step)
    message = (
        f"{worked(birth)} overflows {birth.call.type.dtype}; "
        f"{there.label} turns the inf into {hop.word}, so a gradient is silently zero"
    )
    there = there._replace(label=f"the inf disappears here ({hop.arithmetic} = {hop.word})")
    details = overflow_remedy(blamed.op), element_rows(birth), [there], links(hops)
    return blamed.finding("nonfinite", "error", message, *details)


def _absorbed(recording: Store, step: int) -> list[Hop]:
    """The chain from an element that is finite although the step divided by an inf there."""
    for value in query.operands(recording, step).outputs:
        call = Producer(recording, value)
        name = families.DIVISORS.get(call.family, "self")
        operand = call.tensors.get(name, NONE)
        result, read = (
            recording.elements(value),
            None if operand == NONE else recording.elements(operand),
        )
        if result is None or read is None:
            continue
        divisors, quotients = unrepeated(read, result)
        for element in map(
            tuple, np.argwhere(np.isinf(divisors) & np.isfinite(quotients))[:1].tolist()
        ):
            hop = Hop(recording, Lead(value, element))
            if hop.reading.kind == "pointwise":
                return [hop, *follow(recording, Lead(operand, broadcast(element, read.shape)))]
    return []


def _loses_a_gradient(absorbing: Hop, birth: Hop) -> bool:
    if absorbing.has(StepFlag.BACKWARD):
        # PyTorch's formulas count on 1 ÷ (1 + exp(x)) being 0, and on 0 ÷ inf.
        inside_formula = birth.has(StepFlag.BACKWARD) and birth.family != "exp"
        return inside_formula and (absorbing.family != "div" or absorbing.operand("self") != 0)
    if absorbing.has(StepFlag.DIFFERENTIABLE):
        # A mask of very low numbers may well overflow when it is added, scaled or cast.
        masks = birth.family in ("add", "sub") or not birth.has(StepFlag.DIFFERENTIABLE)
        return not (masks and absorbing.family in _SATURATING)
    # What is left counts only in a norm of gradients, or in the norm of such norms.
    for hop in follow(birth.recording, Lead(birth.call.inputs[0])) if birth.call.inputs else ():
        if hop.has(StepFlag.DIFFERENTIABLE | StepFlag.BACKWARD):
            return not hop.has(StepFlag.DIFFERENTIABLE)
    return False
