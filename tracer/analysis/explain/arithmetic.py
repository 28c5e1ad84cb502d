"""Writes out how one element was computed: `0 ÷ 0`, `exp(120)`, `… + 0 × inf + …`."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...query import operator_name
from ...store.elements import unrepeated
from .call import Producer
from .sources import Reading

Numbers = list[NDArray[Any]]
"""The elements of each source of a reading."""

_SHOWN = 4
_FORMULAS = {
    "add": "{self} + {other}",
    "sub": "{self} − {other}",
    "rsub": "{other} − {self}",
    "mul": "{self} × {other}",
    "div": "{self} ÷ {other}",
    "pow": "{self} ^ {exponent}",
    "neg": "−({self})",
    "reciprocal": "1 ÷ {self}",
    "rsqrt": "1 ÷ sqrt({self})",
    "addcmul": "{self} + {value} × {tensor1} × {tensor2}",
    "addcdiv": "{self} + {value} × {tensor1} ÷ {tensor2}",
    "tanh_backward": "{grad_output} × (1 − {output}²)",
    "sigmoid_backward": "{grad_output} × {output} × (1 − {output})",
    "_to_copy": "{self} as {dtype}",
    "copy": "{src} as {dtype}",
    **{
        name: f"{{self}} {sign} {{other}}"
        for name, sign in dict(gt=">", ge="≥", lt="<", le="≤", eq="=", ne="≠").items()  # noqa: C408
    },
}


def spell(number: Any) -> str:
    if isinstance(number, (np.generic, np.ndarray)):
        number = number.item()
    if isinstance(number, int):
        return str(number)
    if isinstance(number, complex):
        return f"({number:.4g})"
    return "NaN" if math.isnan(number) else f"{number + 0.0:.4g}"


def names_its_operator(call: Producer, reading: Reading) -> bool:
    """Whether it is written out as `log(0)` is, and not as `0 ÷ 0`."""
    is_function = reading.kind == "pointwise" and call.family not in _FORMULAS
    return is_function or reading.kind == "gathered"


def write_out(call: Producer, reading: Reading, numbers: Numbers) -> str:
    """For a reading that is pointwise, a product or gathered."""
    if reading.kind == "pointwise":
        return _pointwise(call, {s.name: n for s, n in zip(reading.sources, numbers, strict=True)})
    if reading.kind == "product":
        return _product(numbers)
    if not any(part.size for part in numbers):
        return f"{operator_name(call.family)}(no elements)"
    if len(numbers) > 1 and all(part.ndim == 0 for part in numbers):
        numbers = [np.array(numbers)]
    lists = [_listed(part) for part in numbers]
    return f"{operator_name(call.family)}({'; '.join(', '.join(items) for items in lists)})"


def _listed(part: NDArray[Any]) -> list[str]:
    (few,) = unrepeated(part, keep=_SHOWN)
    return _some([spell(few.flat[i]) for i in _notable(few)], part.size)


def _pointwise(call: Producer, operands: dict[str, NDArray[Any]]) -> str:
    numbers = {
        name: operands.get(name, given)
        for name, given in call.arguments.items()
        if name in operands
        or (isinstance(given, (int, float, complex)) and not _is_switch(name, given))
    }
    words = defaultdict(lambda: "?", {name: spell(number) for name, number in numbers.items()})
    if call.family not in _FORMULAS:
        return f"{operator_name(call.family)}({', '.join(words.values())})"
    # Operators over lists name their arguments differently.
    words.setdefault("other", words.get("scalar", words.get("scalars", "?")))
    words.setdefault("value", words.get("scalars", "1"))
    if numbers.get("alpha", 1) != 1:
        scaled = "self" if call.family == "rsub" else "other"
        words[scaled] = f"{words['alpha']} × {words[scaled]}"
    for base in ("self", "output") if call.family in ("pow", "tanh_backward") else ():
        if np.isrealobj(number := numbers.get(base, 0)) and np.less(number, 0):
            words[base] = f"({words[base]})"
    words["dtype"] = call.type.dtype
    return _FORMULAS[call.family].format_map(words)


def _is_switch(name: str, argument: Any) -> bool:
    """Whether an argument says how to compute, and is no operand."""
    return name == "dim" or (
        isinstance(argument, bool) and name not in ("other", "exponent", "self")
    )


def products(numbers: Numbers) -> NDArray[Any]:
    left, right = unrepeated(*numbers[:2], keep=_SHOWN)
    with np.errstate(all="ignore"):
        return left.astype(np.result_type(left, np.float64)) * right


def _product(numbers: Numbers) -> str:
    left, right, *added = numbers
    terms = [f"{spell(left[k])} × {spell(right[k])}" for k in _notable(products(numbers), 2)]
    return " + ".join([*map(spell, added), *_some(terms, left.size)])


def _some(items: list[str], total: int) -> list[str]:
    return items if len(items) == total else [*items, f"… {total - len(items)} more"]


def _notable(numbers: NDArray[Any], count: int = _SHOWN) -> list[int]:
    """The positions of the few elements that say most: NaN, inf, -inf, then the largest."""
    if numbers.size <= count:
        return list(range(numbers.size))
    flat = numbers.reshape(-1)
    if (nans := np.isnan(flat)).all():
        return list(range(count))
    marks = (nans, flat == np.inf, flat == -np.inf)
    first = [at for mark in marks if mark[at := int(mark.argmax())]]
    sizes = np.fmin(np.abs(flat).astype(np.float64), np.inf)  # A NaN counts as inf.
    largest = (-sizes).argpartition(count)[:count].tolist()
    return sorted(list(dict.fromkeys(first + largest))[:count])
