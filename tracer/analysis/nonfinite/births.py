"""Says how a NaN or inf was born, and what usually mends that."""

from enum import Enum
from functools import cache

import numpy as np

from ...store import NONE, ScopeKind, ValueFlag
from ..explain import families
from ..explain.chain import Hop
from ..flow import Flow, has


class Cause(Enum):
    OUTSIDE = "outside"
    OTHER_PROCESS = "another process"
    CONSTANT = "constant"
    UNINITIALISED = "uninitialised"
    OVERFLOW = "overflow"
    DIVISION = "division by zero"
    DOMAIN = "outside the domain"
    TOO_FEW = "too few elements"
    FROM_INF = "from an inf"
    UNKNOWN = "unknown"


_LOGS = frozenset(["log", "log2", "log10", "log1p", "xlogy", "logit"])
_LIMITED = _LOGS | {"sqrt", "rsqrt", "pow", "acos", "asin", "acosh", "atanh", "erfinv", "lgamma"}
_AVERAGES = frozenset(
    ["mean", "var", "std", "var_mean", "std_mean", "nll_loss_forward", "mse_loss"]
)
_LARGEST = {"float16": 65504.0, "float64": 1.8e308, "complex128": 1.8e308}


def cause_of(hop: Hop) -> Cause:
    """Why this element is NaN or inf, given that no operand element is of the same kind."""
    if hop.step == NONE or hop.call.family in families.FROM_PYTHON:
        return Cause.OUTSIDE
    if hop.flow.is_collective(hop.step):
        return Cause.OTHER_PROCESS
    call = hop.call
    if call.family in families.UNINITIALISED:
        return Cause.UNINITIALISED
    if call.family in families.CONSTANTS and not hop.reading.sources:
        return Cause.CONSTANT
    if hop.is_nan and hop.leads_to(np.isinf) + hop.leads_by(hop.flow.infs):
        return Cause.FROM_INF
    given = [a for name, a in call.arguments.items() if isinstance(a, float) and name != "ord"]
    if not np.isfinite(given).all():
        return Cause.FROM_INF if hop.is_nan and np.isinf(given).any() else Cause.CONSTANT
    if call.family in families.DIVISORS:
        return _of_quotient(hop)
    if call.family in _LIMITED:
        return Cause.DOMAIN
    if call.family in _AVERAGES and hop.is_nan and _count_read(hop) <= 1:
        return Cause.TOO_FEW
    operands = [source.value for source in hop.reading.sources]
    if call.family in families.GROWING or reads_huge(hop.flow, operands, hop.value):
        return Cause.OVERFLOW
    return Cause.UNKNOWN


def _of_quotient(hop: Hop) -> Cause:
    name = families.DIVISORS[hop.call.family]
    divisor = hop.operand(name)
    if divisor == 0:
        return Cause.DIVISION
    if hop.is_nan:
        return Cause.DOMAIN if hop.call.family in _LIMITED else Cause.DIVISION
    if divisor is not None:
        return Cause.OVERFLOW
    exponent = hop.call.get("exponent")
    return Cause.OVERFLOW if isinstance(exponent, int | float) and exponent > 0 else Cause.UNKNOWN


def _count_read(hop: Hop) -> int:
    if hop.numbers is not None:
        return sum(part.size for part in hop.numbers)
    return sum(hop.flow.type(source.value).size for source in hop.reading.sources)


def reads_huge(flow: Flow, operands: list[int], result: int) -> bool:
    """Whether an operand's square comes near to overflowing the result's dtype."""
    rows = flow.values.content[operands]
    limit = _LARGEST.get(flow.type(result).dtype, 3.4e38) ** 0.45
    return bool((np.fmax(-flow.contents.minimum[rows], flow.contents.maximum[rows]) > limit).any())


def is_mask(birth: Hop) -> bool:
    """Whether an inf was put there on purpose, so that the fault is in how it was used."""
    cause = cause_of(birth)
    if cause in (Cause.CONSTANT, Cause.OUTSIDE):
        writes_data = cause == Cause.OUTSIDE or birth.call.family in ("fill", "scalar_tensor")
        return not writes_data or birth.number is None or birth.number < 0
    return birth.call.family in _LOGS and _holds_only_zero_and_one(birth)


def _holds_only_zero_and_one(birth: Hop) -> bool:
    operand = birth.call.inputs[0]
    array = birth.flow.array(operand)
    step = birth.flow.producer(operand)
    from_mask = step != NONE and not any(map(birth.flow.is_float, birth.flow.inputs(step)))
    if has(birth.flow.values.flags[operand], ValueFlag.LEAF) or array is None:
        return False
    return from_mask and bool(((array == 0) | (array == 1)).all())


_EPSILON = "Add a small epsilon to the divisor, or clamp it away from 0."
_NORM_AT_ZERO = (
    "Its slope is infinite at 0. Add a small epsilon under the root, as in sqrt(x + 1e-12), "
    "or use torch.linalg.vector_norm, whose gradient is 0 there."
)
_LOG_OF_ZERO = (
    "Stay in log space (log_softmax, logsigmoid, binary_cross_entropy_with_logits), "
    "or clamp the operand above 0 first."
)
_UNIT_RANGE = "Clamp the operand strictly inside its range, as in x.clamp(-1 + 1e-6, 1 - 1e-6)."
_DEGENERATE = (
    "The vectors of a repeated eigenvalue or singular value have no gradient. Use only the values "
    "(eigvalsh, svdvals), or part them with a little noise on the diagonal."
)
_NEGATIVE_LOG = (
    "The operand is negative. Keep it positive with softplus or exp, or learn its logarithm."
)
_HALF_OPTIMIZER = (
    "The optimizer's eps and squared gradients round to 0 in float16. Keep the parameters in "
    "float32 and use autocast, or raise eps to 1e-4."
)


@cache
def _remedies() -> dict[tuple[str, Cause], str]:
    table = {
        ("sqrt", Cause.DOMAIN): "Clamp the operand to a small positive minimum before the root.",
        ("pow", Cause.DOMAIN): "A negative base has no fractional power: clamp it, or take abs.",
        ("pow", Cause.DIVISION): "A power below 1 has an infinite slope at 0: add a small epsilon.",
        ("sqrt", Cause.DIVISION): _NORM_AT_ZERO,
        ("exp", Cause.OVERFLOW): "Use a form that cannot overflow (softplus, logsumexp, softmax, "
        "sigmoid), subtract the maximum first, or clamp the exponent.",
        ("xlogy", Cause.DOMAIN): "The logarithm's operand must be above 0. kl_div takes its target "
        "as probabilities, unless log_target=True.",
        ("_ctc_loss", Cause.UNKNOWN): "A target is too long to be aligned with its input. Give it "
        "more time steps, or pass zero_infinity=True.",
        ("nll_loss_forward", Cause.TOO_FEW): "Every target is ignore_index, so the mean is "
        "0 ÷ 0. Skip such a batch, or sum and divide by a count clamped to 1.",
    }
    for cause in (Cause.DOMAIN, Cause.DIVISION):
        table |= {(name, cause): _LOG_OF_ZERO for name in _LOGS - {"xlogy"}}
        table |= {(name, cause): _UNIT_RANGE for name in ("acos", "asin", "atanh", "erfinv")}
        table |= {
            (name, cause): _DEGENERATE for name in ("_linalg_eigh", "linalg_eig", "_linalg_svd")
        }
    for name in families.SOFTMAXES | {"logsumexp"}:
        table[name, Cause.FROM_INF] = (
            "A row that is masked everywhere has no answer. Leave one position unmasked in each "
            "row, or mask with torch.finfo(dtype).min and drop those rows afterwards."
        )
    return table


_BY_CAUSE = {
    Cause.OUTSIDE: "Check the data where it is made or loaded, with torch.isfinite.",
    Cause.OTHER_PROCESS: "This process did not send it. Check the other ranks' recordings.",
    Cause.CONSTANT: "This constant reaches the result. If it is a mask, check that nothing that "
    "counts, such as a target class, is masked.",
    Cause.UNINITIALISED: "Part of this tensor is read before it is written: fill it all, or "
    "start from torch.zeros.",
    Cause.OVERFLOW: "Scale the operands down, or compute this in a wider dtype.",
    Cause.DIVISION: _EPSILON,
    Cause.DOMAIN: "Clamp the operand into the operator's domain.",
    Cause.TOO_FEW: "It averages over too few elements. Handle the empty or single case apart.",
    Cause.FROM_INF: "Arithmetic on an inf mask gives NaN (0 × inf, inf − inf). Select with "
    "masked_fill or where before the arithmetic, or mask with a large finite number.",
    Cause.UNKNOWN: "Check this operator's operands: they are finite, and its result is not.",
}

_HIDDEN = (
    "What is left out afterwards is still differentiated, and a zero times NaN or inf is NaN. "
    "Make the input safe first: f(torch.where(ok, x, 1.0)), not only torch.where(ok, f(x), ...)."
)
DIVERGED = "The loss grew until it overflowed: lower the learning rate, or clip the gradients."


def _is_part_of_logdet(birth: Hop) -> bool:
    stacks = birth.flow.steps.stack
    return stacks[birth.step] in stacks[birth.flow.steps_of({"_linalg_slogdet"})]


def overflow_remedy(forward_family: str) -> str:
    return _remedies().get((forward_family, Cause.OVERFLOW), _BY_CAUSE[Cause.OVERFLOW])


def remedy_for(birth: Hop, forward_family: str, cause: Cause, hidden: bool) -> str:
    """`hidden`: the forward went on to leave that element out."""
    special = _remedies().get((forward_family, cause))
    if cause == Cause.DOMAIN and birth.is_nan and forward_family in ("log", "log2", "log10"):
        special = _NEGATIVE_LOG
    if cause == Cause.CONSTANT and birth.is_nan and _is_part_of_logdet(birth):
        special = "logdet gives NaN for a negative determinant. Use torch.linalg.slogdet(A)[1]."
    if cause == Cause.DIVISION and birth.flow.enclosing(birth.step, ScopeKind.OPTIMIZER):
        special = _HALF_OPTIMIZER if birth.flow.type(birth.value).dtype == "float16" else special
    if hidden and not (special and cause == Cause.FROM_INF):
        return _HIDDEN
    return special or _BY_CAUSE[cause]
