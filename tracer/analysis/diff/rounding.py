"""Estimates how much of a value is rounding error, where larger terms cancelled to give it.

So the dust of a gradient that is 0 in theory can be told from a gradient that is only small.
"""

from math import inf, sqrt

from ... import query
from ...store import StepFlag, Store
from ..explain import families

_ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3, "float64": 4e-15, "complex128": 4e-15}
_ROUNDING_OF_FLOAT32 = 2e-6
_CANCELLED = 16
"""A sum has cancelled if it is this many times smaller than its terms."""
_SCALINGS = {"mul", "div", "neg", "abs", "pow", "sqrt"}


class Rounding:
    def __init__(self, recording: Store) -> None:
        self._recording, self._norms = recording, query.arrays_of(recording).values.norm
        self._shares: dict[int, float] = {}
        self._next_step = 0

    def share(self, value: int) -> float:
        """The error as a part of the value's own size: 1 or more for dust, and 0 for most."""
        while self._next_step <= self._recording.producer(value):
            inputs, outputs, _ = query.operands(self._recording, self._next_step)
            for output in outputs if inputs else ():
                if 0 < self._norms.item(output) < inf and (share := self._estimate(inputs, output)):
                    self._shares[output] = share
            self._next_step += 1
        return self._shares.get(value, 0)

    def _estimate(self, inputs: list[int], output: int) -> float:
        recording, norm = self._recording, self._norms.item(output)
        family, type_ = query.family(recording.op(self._next_step)), recording.type(output)
        is_formula = "backward" in family and recording.has(self._next_step, StepFlag.BACKWARD)
        terms = [(self._shares.get(v, 0), self._norms.item(v)) for v in inputs]
        if family in _SCALINGS or query.is_view(recording, self._next_step):
            return max(share for share, _ in terms)
        if family == "mse_loss_backward":
            factor = terms[0][1] * 2 / type_.size
            terms = [(share, size * factor) for share, size in terms[1:]]
        elif is_formula and family in families.POINTWISE:
            return terms[0][0]
        elif is_formula:
            terms = terms[:1]
        elif family == "mean":
            terms = [(terms[0][0], terms[0][1] * type_.size / recording.type(inputs[0]).size)]
        elif family in families.PRODUCTS:
            left, right = map(recording.type, inputs[-2:])
            spread = sqrt(left.shape[-1] * type_.size / max(left.size * right.size, 1))
            (of_left, left_size), (of_right, right_size) = terms[-2:]
            terms[-2:] = [(max(of_left, of_right), left_size * right_size * spread)]
        terms = [(share, size / norm) for share, size in terms if size < inf]
        errors = [share * min(size, 1) for share, size in terms]
        if is_formula or family in families.PRODUCTS or family in ("add", "sub", "sum", "mean"):
            unit = _ROUNDING.get(type_.dtype, _ROUNDING_OF_FLOAT32)
            count = recording.type(inputs[0]).size / type_.size
            # A long sum gathers more error. One of 16-bit numbers is added up in 32 bits.
            unit *= 1 if "float16" in type_.dtype else max(sqrt(count) / 8, 1)
            # A fused formula may only have scaled its operand down, error and all.
            is_sum = not is_formula or count >= _CANCELLED
            errors += [(unit + share * is_sum) * size for share, size in terms if size > _CANCELLED]
        return max(errors, default=0)
