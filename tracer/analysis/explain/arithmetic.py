"""Writes out how one element was computed: `0 ÷ 0`, `exp(120)`, `… + 0 × inf + …`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .call import Call, Tensor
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
    if isinstance(number, np.generic | np.ndarray):
        number = number.item()
    if isinstance(number, int):
        return str(number)
    if isinstance(number, complex):
        return f"({number:.4g})"
    return "NaN" if math.isnan(number) else f"{number + 0.0:.4g}"


def title(family: str) -> str:
    """An operator as the user knows it: `softmax` for `_softmax`."""
    known = {"_to_copy": "cast", "linalg_vector_norm": "norm", "_local_scalar_dense": "item"}
    name = family.removeprefix("gradwalk.").lstrip("_")
    return known.get(family, name.removeprefix("native_").removesuffix("_forward"))


def worked(subject: str, arithmetic: str) -> str:
    """`div (0 ÷ 0)`; but `log(0)`, which has the name in it already."""
    if arithmetic.startswith(f"{subject}("):
        return arithmetic
    return f"{subject} ({arithmetic})" if arithmetic else subject


def write_out(call: Call, reading: Reading, numbers: Numbers) -> str:
    if reading.kind == "pointwise":
        return _pointwise(call, {s.name: n for s, n in zip(reading.sources, numbers, strict=True)})
    if reading.kind == "product":
        return _product(numbers)
    if reading.kind != "gathered":
        return ""
    if not any(part.size for part in numbers):
        return f"{title(call.family)}(no elements)"
    if len(numbers) > 1 and all(part.ndim == 0 for part in numbers):
        numbers = [np.array(numbers)]
    lists = [_some([spell(part.flat[i]) for i in _notable(part)], part.size) for part in numbers]
    return f"{title(call.family)}({'; '.join(', '.join(items) for items in lists)})"


def _pointwise(call: Call, operands: dict[str, NDArray[Any]]) -> str:
    words = {}
    for name, argument in call.arguments.items():
        if isinstance(argument, Tensor) and name in operands:
            words[name] = spell(operands[name])
        elif isinstance(argument, int | float | complex) and not _is_switch(name, argument):
            words[name] = spell(argument)
    if call.family not in _FORMULAS:
        return f"{title(call.family)}({', '.join(words.values())})"
    # Operators over lists name their arguments differently.
    words.setdefault("other", words.get("scalar", words.get("scalars", "?")))
    words.setdefault("value", words.get("scalars", "1"))
    if words.get("alpha", "1") != "1":
        scaled = "self" if call.family == "rsub" else "other"
        words[scaled] = f"{words['alpha']} × {words[scaled]}"
    for name in ("self", "output") if call.family in ("pow", "tanh_backward") else ():
        if words.get(name, "").startswith("-"):
            words[name] = f"({words[name]})"
    words["dtype"] = call.flow.type(call.value).dtype
    return _FORMULAS[call.family].format_map(_OrUnknown(words))


def _is_switch(name: str, argument: Any) -> bool:
    """Whether an argument says how to compute, and is no operand."""
    return name == "dim" or (
        isinstance(argument, bool) and name not in ("other", "exponent", "self")
    )


class _OrUnknown(dict[str, str]):
    def __missing__(self, key: str) -> str:
        return "?"


def products(numbers: Numbers) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return numbers[0].astype(np.result_type(numbers[0], np.float64)) * numbers[1]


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
    marks = (np.isnan(flat), flat == np.inf, flat == -np.inf)
    first = [at for mark in marks if mark[at := int(mark.argmax())]]
    sizes = np.fmin(np.abs(flat).astype(np.float64), np.inf)  # A NaN counts as inf.
    largest = (-sizes).argpartition(count)[:count].tolist()
    return sorted(list(dict.fromkeys(first + largest))[:count])
