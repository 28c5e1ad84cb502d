"""Decides whether two lists of tensors differ beyond rounding."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .differences import widened


class Mismatch(NamedTuple):
    slot: int
    element: int
    """The flat index at which they differ most."""
    ours: Tensor | None
    theirs: Tensor | None
    nonfinite: bool
    """Whether theirs is NaN or inf where ours is finite."""


def mismatches(
    ours: Sequence[Tensor | None],
    theirs: Sequence[Tensor | None],
    eps: float,
    sources: Iterable[Tensor] = (),
) -> list[Mismatch]:
    """None equals zeros, and nothing is expected where ours is not finite.

    A gradient that cancels to zero keeps the rounding errors of its terms. Their size is unknown,
    so that of the other results, and of the `sources` that all were computed from, stands for it.
    """
    floor = min(64 * eps, 0.05) * max(map(_largest, [*ours, *sources]), default=0.0)
    found = []
    for slot, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        like = their if our is None else our
        if like is None or like.numel() == 0:
            continue
        expected, given = (
            widened(torch.zeros_like(like) if t is None else t) for t in (our, their)
        )
        if expected.shape != given.shape:
            found.append(Mismatch(slot, 0, our, their, False))
            continue
        gaps = (given - expected).abs().nan_to_num(torch.inf, torch.inf)
        gaps = gaps.masked_fill(~expected.isfinite(), 0)
        inexact = like.is_floating_point() or like.is_complex()
        if gaps.max() > (eps**0.5 * _largest(our) + floor if inexact else 0):
            nonfinite = bool(gaps.max().isinf())
            found.append(Mismatch(slot, int(gaps.argmax()), our, their, nonfinite))
    return found


def coarsest_rounding(tensors: Sequence[Tensor]) -> float:
    """The machine epsilon of the coarsest format that a call on these tensors computes in."""
    dtypes = {t.dtype for t in tensors if t.is_floating_point() or t.is_complex()}
    for device in {t.device.type for t in tensors}:
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            dtypes.add(torch.get_autocast_dtype(device))
    # A body may compute in float32 between inputs and outputs in float64.
    return max(torch.finfo(dtype).eps for dtype in {*dtypes, torch.float32})


def _largest(tensor: Tensor | None) -> float:
    if tensor is None or tensor.numel() == 0:
        return 0.0
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return float(widened(tensor).abs().nan_to_num(0, 0).max())
