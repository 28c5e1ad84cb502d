"""Checks that a step's recorded operands can have given its NaN or inf.

If they cannot, the operator read other numbers: their memory was written with no step.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import query
from ...store import Event
from ...store.elements import unrepeated
from . import families
from .arithmetic import Numbers
from .call import Producer
from .sources import Reading

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sinh", "cosh", "sqrt")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "reciprocal")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "acosh", "atanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "div": np.divide,
    "pow": np.power,
}
_NORMALISING = {"native_layer_norm", "native_group_norm"}
_SQUARING = {"linalg_vector_norm", "norm", "dist", "mse_loss", "std", "var", *_NORMALISING}
_BOUNDED = families.TAME | families.GROWING - {*_FUNCTIONS, "prod", "cumprod", "linalg_matrix_exp"}
"""No result is larger than the product of the operands' sizes and their count, or its square."""
_COMPUTED_IN = {"float16": "f2", "bfloat16": "f4", "float32": "f4", "float64": "f8"}


def must_be_finite(call: Producer, reading: Reading, numbers: Numbers | None) -> bool:
    """False wherever that cannot be told. `numbers` is None if the elements were dropped."""
    if call.type.dtype not in _COMPUTED_IN:
        return False
    dtype = np.dtype(_COMPUTED_IN[call.type.dtype])
    limit = float(np.finfo(dtype).max) / 2
    if call.family in _FUNCTIONS:
        if numbers is None or reading.kind != "pointwise":
            return False
        return abs(_evaluated(call, reading, numbers, dtype)) < limit
    if call.family in _NORMALISING:
        return call.get("eps", 0) > 1 / limit and _bound(call, reading, numbers) < limit
    only_moves = reading.kind == "moved" and reading.sources
    is_bounded = only_moves or call.family in _BOUNDED or call.family == Event.REFRESH
    return bool(is_bounded) and _bound(call, reading, numbers) < limit


def _evaluated(call: Producer, reading: Reading, numbers: Numbers, dtype: np.dtype[Any]) -> float:
    given = call.arguments | {s.name: n for s, n in zip(reading.sources, numbers, strict=True)}
    operands = [x for x in given.values() if isinstance(x, (int, float, complex, np.ndarray))]
    is_binary = call.family in ("div", "pow")
    if len(operands) != 1 + is_binary or any(map(np.iscomplexobj, operands)):
        return math.nan
    with np.errstate(all="ignore"):
        return float(_FUNCTIONS[call.family](*(np.asarray(x).astype(dtype) for x in operands)))


def _bound(call: Producer, reading: Reading, numbers: Numbers | None) -> float:
    recording, read = call.recording, [source.value for source in reading.sources]
    if numbers is None:
        values = query.arrays_of(recording).values
        if not values.measured[read].all() or values.nonfinite[read].any():
            return math.inf
        sizes = np.fmax(-values.minimum[read], values.maximum[read]).tolist()
        counts = [recording.type(value).size for value in read]
    else:
        sizes = [float(np.abs(*unrepeated(part)).max(initial=0)) for part in numbers]
        counts = [part.size for part in numbers]
    sizes += [abs(x) for x in call.arguments.values() if isinstance(x, (int, float, complex))]
    if not all(map(math.isfinite, sizes)) or 0 in counts:
        return math.inf
    if reading.kind == "moved" or call.family == Event.REFRESH:
        return max(sizes, default=0)
    bound = math.prod(max(float(size), 1) for size in sizes) * max(sum(counts), 1)
    if call.family not in _SQUARING:
        return bound
    has_pole = call.family in ("std", "var") and sum(counts) <= call.get("correction", 1)
    return (
        math.inf if has_pole or call.get("ord", call.get("p", 2)) not in (1, 2) else bound * bound
    )
