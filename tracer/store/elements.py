"""Reads a value's elements out of a blob: a flat run of bytes that values may share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .rows import TensorType

if TYPE_CHECKING:
    from torch import Tensor

Blobs = Sequence[NDArray[np.uint8]]

ITEM_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
"""The dtypes whose elements are kept."""
_RAW = {size: np.dtype(f"V{size}") for size in ITEM_SIZES.values()}


def _copy_bits(blob: NDArray[np.uint8], offset: int, type_: TensorType) -> NDArray[Any]:
    size = ITEM_SIZES[type_.dtype]
    if 0 in type_.shape:
        return np.empty(type_.shape, _RAW[size])
    strides = [stride * size for stride in type_.strides]
    # Unlike as_strided, this constructor refuses to reach beyond the buffer.
    return np.ndarray(type_.shape, _RAW[size], blob, offset * size, strides).copy(order="C")


def read_tensor(blob: NDArray[np.uint8], offset: int, type_: TensorType) -> "Tensor":
    import torch

    dtype = getattr(torch, type_.dtype)
    if type_.size == 0:
        return torch.empty(type_.shape, dtype=dtype, device="cpu")
    flat = _copy_bits(blob, offset, type_).reshape(-1).view(np.uint8)
    return torch.from_numpy(flat).view(dtype).reshape(type_.shape)


def read_array(blob: NDArray[np.uint8], offset: int, type_: TensorType) -> NDArray[Any]:
    if type_.dtype.startswith("float8"):
        return read_tensor(blob, offset, type_).float().numpy()
    bits = _copy_bits(blob, offset, type_)
    if type_.dtype == "bfloat16":
        widened = bits.view(np.uint16).astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    return bits.view(type_.dtype)
