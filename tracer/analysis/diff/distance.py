"""Measures how far a value of one run lies from its counterpart in another."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import query
from ...store import NONE, Store, Value, ValueFlag

_RTOL = 1e-4
_RTOL_OF_FORMAT = {"float16": 1e-2, "bfloat16": 5e-2}


class Distance(NamedTuple):
    relative: float
    """The largest difference over the largest magnitude; inf if shapes or NaNs differ."""
    what: str
    """`element [1, 2]`, `shape`, or the name of a statistic."""
    a: Any
    b: Any


def default_rtol(a: Store, b: Store) -> float:
    """Wider where only one of the runs computes in a 16-bit format."""
    return max([_RTOL, *(_RTOL_OF_FORMAT.get(d, 0) for d in query.dtypes(a) ^ query.dtypes(b))])


def _are_identical(left: NDArray[Any], right: NDArray[Any]) -> bool:
    return left.dtype == right.dtype and left.tobytes() == right.tobytes()


@dataclass
class Comparer:
    a: Store
    b: Store
    rtol: float
    atol: float
    by_statistics: int = 0
    """How many pairs of values it had to compare without their elements."""
    unmeasured: int = 0
    """How many it could not compare at all."""
    _agreeing: set[tuple[int, int]] = field(default_factory=set)

    def gap(self, in_a: int, in_b: int) -> Distance | None:
        """None if they agree within the tolerance."""
        contents = self.a.content(in_a), self.b.content(in_b)
        if contents in self._agreeing:
            return None
        gap = self._measure(in_a, in_b)
        if gap is None:
            self._agreeing.add(contents)
        return gap

    def _measure(self, in_a: int, in_b: int) -> Distance | None:
        left, right = self.a.array(in_a), self.b.array(in_b)
        if left is not None and right is not None and _are_identical(left, right):
            return None
        x, y = self.a.value(in_a), self.b.value(in_b)
        if (x.flags | y.flags) & (ValueFlag.UNINITIALISED | ValueFlag.UNREAD):
            return None
        if x.type.size != y.type.size:
            return Distance(math.inf, "shape", list(x.type.shape), list(y.type.shape))
        if left is None or right is None:
            return self._gap_of_statistics(x, y)
        found = self._worst(left.reshape(-1), right.reshape(-1))
        if found is None:
            return None
        relative, index = found
        element = [int(i) for i in np.unravel_index(index, left.shape)]
        what = f"element {element}" if element else "value"
        return Distance(relative, what, left.flat[index].item(), right.flat[index].item())

    def gap_to_none(self, in_a: int, in_b: int) -> Distance | None:
        """Of gradients, either of which may be NONE. None equals zeros."""
        if NONE not in (in_a, in_b):
            return self.gap(in_a, in_b)
        statistics = (self.b.value(in_b) if in_a == NONE else self.a.value(in_a)).statistics
        if statistics is None or statistics.norm <= self.atol:
            return None
        norms = (None, statistics.norm) if in_a == NONE else (statistics.norm, None)
        return Distance(math.inf, "norm", *norms)

    def _gap_of_statistics(self, x: Value, y: Value) -> Distance | None:
        if x.statistics is None or y.statistics is None:
            self.unmeasured += 1
            return None
        self.by_statistics += 1
        for names in (("nans",), ("infs",), ("norm",), ("minimum", "maximum", "mean")):
            left, right = ([getattr(v.statistics, name) for name in names] for v in (x, y))
            if found := self._worst(np.array(left), np.array(right)):
                relative, index = found
                return Distance(relative, names[index], left[index], right[index])
        return None

    def _worst(self, left: NDArray[Any], right: NDArray[Any]) -> tuple[float, int] | None:
        same = left == right
        if same.all():
            return None
        exact = left.dtype.kind in "biu" and right.dtype.kind in "biu"
        wide = np.result_type(left, right, np.float64)
        left, right = left.astype(wide), right.astype(wide)
        same |= np.isnan(left) & np.isnan(right)
        finite = np.isfinite(left) & np.isfinite(right)
        if not (same | finite).all():
            return math.inf, int(np.argmin(same | finite))
        with np.errstate(all="ignore"):
            gaps = np.where(same, 0, np.abs(left - right))
        scale = np.maximum(np.abs(left), np.abs(right)).max(where=finite, initial=0)
        index = int(np.argmin(same) if exact else gaps.argmax())
        if not exact and gaps[index] <= self.atol + self.rtol * scale:
            return None
        return float(gaps[index] / scale), index
