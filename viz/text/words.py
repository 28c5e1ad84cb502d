"""How names, numbers and types are written, the same on every screen, picture and report."""

import math

from ...tracer.store import TensorType

_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "not measured"
    return "NaN" if math.isnan(value) else f"{value:.{digits}g}"


def tensor_type(type_: TensorType) -> str:
    """`f32[2, 3]`."""
    dtype = type_.dtype
    for long, short in _SHORT_DTYPES.items():
        if dtype.startswith(long):
            dtype = short + dtype.removeprefix(long)
    return f"{dtype}[{', '.join(map(str, type_.shape))}]"


def byte_size(size: int) -> str:
    """`512 B`, `1.5 MiB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
