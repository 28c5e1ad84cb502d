"""Measures how far a value of one run lies from its counterpart in another."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import query
from ...store import NONE, Store, Value, ValueFlag
from ...store.elements import unrepeated
from .rounding import Rounding

_RTOL, _ATOL = 1e-4, 1e-7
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


class _Slack(NamedTuple):
    """What is allowed on top of `rtol`."""

    absolute: float
    of_a: float = 0
    """This, like `of_b`, is a part of that value's own size."""
    of_b: float = 0


class Comparer:
    def __init__(self, a: Store, b: Store, rtol: float, atol: float | None) -> None:
        self.a, self.b, self.rtol = a, b, rtol
        self.atol, self._gradient_atol = (_ATOL, 0) if atol is None else (atol, atol)
        self.by_statistics = 0
        """How many pairs of values it had to compare without their elements."""
        self.unmeasured = 0
        """How many it could not compare at all."""
        self._agreeing: set[tuple[int, int, bool]] = set()
        self._rounding_a, self._rounding_b = Rounding(a), Rounding(b)

    def gap(self, in_a: int, in_b: int, of_gradients: bool = False) -> Distance | None:
        """None if they agree within the tolerance."""
        contents = self.a.content(in_a), self.b.content(in_b), of_gradients
        if contents in self._agreeing:
            return None
        gap = self._measure(in_a, in_b, of_gradients)
        if gap is None:
            self._agreeing.add(contents)
        return gap

    def _measure(self, in_a: int, in_b: int, of_gradients: bool) -> Distance | None:
        left, right = self.a.elements(in_a), self.b.elements(in_b)
        if left is not None and right is not None and left.size == right.size:
            left, right = unrepeated(left, right.reshape(left.shape))
            if _are_identical(left, right):
                return None
        x, y = self.a.value(in_a), self.b.value(in_b)
        if (x.flags | y.flags) & (ValueFlag.UNINITIALISED | ValueFlag.UNREAD):
            return None
        if x.type.size != y.type.size:
            return Distance(math.inf, "shape", list(x.type.shape), list(y.type.shape))
        slack = _Slack(self.atol)
        if of_gradients:
            shares = self._rounding_a.share(in_a), self._rounding_b.share(in_b)
            slack = _Slack(self._gradient_atol, *shares)
        if left is None or right is None:
            return self._gap_of_statistics(x, y, slack)
        found = self._worst(left.reshape(-1), right.reshape(-1), slack)
        if found is None:
            return None
        relative, index = found
        element = [int(i) for i in np.unravel_index(index, left.shape)]
        what = f"element {element}" if element else "value"
        return Distance(relative, what, left.flat[index].item(), right.flat[index].item())

    def gap_to_none(self, in_a: int, in_b: int) -> Distance | None:
        """Of gradients, either of which may be NONE. None equals zeros."""
        if NONE not in (in_a, in_b):
            return self.gap(in_a, in_b, of_gradients=True)
        run, rounding = (self.b, self._rounding_b) if in_a == NONE else (self.a, self._rounding_a)
        statistics = run.statistics(value := max(in_a, in_b))
        if not statistics or statistics.norm <= self._gradient_atol or rounding.share(value) >= 1:
            return None
        norms = (None, statistics.norm) if in_a == NONE else (statistics.norm, None)
        return Distance(math.inf, "norm", *norms)

    def _gap_of_statistics(self, x: Value, y: Value, slack: _Slack) -> Distance | None:
        if x.statistics is None or y.statistics is None:
            self.unmeasured += 1
            return None
        self.by_statistics += 1
        for names in (("nans",), ("infs",), ("norm",), ("minimum", "maximum", "mean")):
            left, right = ([getattr(v.statistics, name) for name in names] for v in (x, y))
            if found := self._worst(np.array(left), np.array(right), slack):
                relative, index = found
                return Distance(relative, names[index], left[index], right[index])
        return None

    def _worst(
        self, left: NDArray[Any], right: NDArray[Any], slack: _Slack
    ) -> tuple[float, int] | None:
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
        size_a, size_b = (np.abs(side).max(where=finite, initial=0) for side in (left, right))
        scale, rounding = max(size_a, size_b), max(slack.of_a * size_a, slack.of_b * size_b)
        index = int(np.argmin(same) if exact else gaps.argmax())
        if not exact and gaps[index] <= slack.absolute + self.rtol * scale + rounding:
            return None
        return float(gaps[index] / scale), index
