"""A heap in which all new memory bears a mark, and the search for that mark in a recording."""

import ctypes
from contextlib import contextmanager

import numpy as np
import pytest
import torch

MARK = 0x7A
_FREED = MARK ^ 0xFF
_M_PERTURB = -6
_WORDS = [bytes([byte]) * 4 for byte in (MARK, _FREED)]
_NUMBERS = [
    float(np.frombuffer(word * 2, dtype)[0])
    for word in _WORDS
    for dtype in ("f4", "f8", "i4", "i8")
]


@contextmanager
def marked_heap():
    """glibc fills what is freed with the given byte, and what is allocated with its complement."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(_M_PERTURB, _FREED)
    try:
        if not (torch.empty(4096, dtype=torch.uint8) == MARK).all():
            pytest.skip("PyTorch's memory does not come from glibc here")
        yield
    finally:
        mallopt(_M_PERTURB, 0)


def marked(shape):
    """An array that holds the mark in every element."""
    return np.full(shape, _NUMBERS[0], np.float32)


def leaks(recording):
    """Where the mark is: the operator that made each such value, or else `blobs`."""
    contents, found = recording.tables.contents, []
    in_blobs = any(word in bytes(blob) for blob in recording.blobs for word in _WORDS)
    extremes = np.isin(contents.minimum, _NUMBERS) | np.isin(contents.maximum, _NUMBERS)
    for value in map(recording.value, range(len(recording.tables.values))):
        elements = recording.array(value.id).tobytes() if in_blobs and value.kept else b""
        if extremes[recording.tables.values.content[value.id]] or any(
            w in elements for w in _WORDS
        ):
            step = recording.step(value.producer) if value.producer >= 0 else None
            slot = step and [output.value for output in step.outputs].index(value.id)
            found.append(f"{step.op} → {slot}" if step else "outside")
    return found or ["blobs"] * in_blobs
