"""Cuts a plane of at most two dimensions out of an array of any rank."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....tracer.store.elements import unrepeated
from ...cursor import Stuck

Axis = int | range


class Plane(NamedTuple):
    axes: tuple[Axis, ...]
    """For each dimension, a fixed index or the indices shown."""

    @property
    def rows(self) -> range:
        free = self._free
        return free[0] if free else range(1)

    @property
    def columns(self) -> range:
        free = self._free
        return free[1] if len(free) > 1 else range(1)

    @property
    def _free(self) -> list[range]:
        return [axis for axis in self.axes if isinstance(axis, range)]

    def element(self, row: int, column: int) -> tuple[int, ...]:
        indices = iter((self.rows[row], self.columns[column]))
        return tuple(next(indices) if isinstance(axis, range) else axis for axis in self.axes)

    def label(self, shape: tuple[int, ...]) -> str:
        return ", ".join(map(_axis_label, self.axes, shape))

    def turned(self, direction: int, shape: tuple[int, ...]) -> "Plane":
        """The next plane, counting through the fixed dimensions as an odometer does."""
        axes = list(self.axes)
        for dimension, axis in reversed(list(enumerate(axes))):
            if isinstance(axis, int):
                carry, axes[dimension] = divmod(axis + direction, shape[dimension])
                if not carry:
                    break
        return Plane(tuple(axes))


def first_fault(array: NDArray[Any]) -> tuple[int, ...] | None:
    """The first NaN, or else the first inf."""
    (array,) = unrepeated(array)
    for faults in (np.isnan(array), np.isinf(array)):
        if faults.any():
            return tuple(int(i) for i in np.unravel_index(faults.argmax(), array.shape))
    return None


def plane_through(element: tuple[int, ...], shape: tuple[int, ...]) -> Plane:
    """The last two dimensions."""
    return Plane((*element[:-2], *map(range, shape[-2:])))


def parse_plane(text: str, shape: tuple[int, ...]) -> Plane:
    """Reads indices as Python writes them: `0, :, 2:8`."""
    inner = text.strip().removeprefix("[").removesuffix("]").strip().rstrip(",")
    parts = [part.strip() for part in inner.split(",")] if inner else []
    missing = len(shape) - len([part for part in parts if part != "..."])
    if missing < 0:
        raise Stuck(f"That is too many indices: the tensor has {len(shape)} dimensions.")
    gap = parts.index("...") if "..." in parts else len(parts)
    parts[gap : gap + 1] = [":"] * missing
    if len(parts) != len(shape):
        raise Stuck("“...” may stand only once.")
    axes = tuple(map(_parse_axis, parts, shape))
    if sum(isinstance(axis, range) for axis in axes) > 2:
        raise Stuck("A table has two dimensions: give a number for each of the others.")
    return Plane(axes)


def _parse_axis(text: str, size: int) -> Axis:
    try:
        bounds = [int(part) if part.strip() else None for part in text.split(":")]
        indices = range(size)[slice(*bounds) if ":" in text else int(text)]
    except IndexError:
        raise Stuck(f"Index {text} is outside a dimension of size {size}.") from None
    except (ValueError, TypeError):
        raise Stuck(f"“{text}” is neither an index nor a slice.") from None
    if isinstance(indices, int):
        return indices
    if indices.step < 0:
        raise Stuck("A slice's step must be positive.")
    if not indices:
        raise Stuck(f"“{text}” selects nothing in a dimension of size {size}.")
    return indices


def _axis_label(axis: Axis, size: int) -> str:
    if isinstance(axis, int):
        return str(axis)
    ends = f"{axis.start or ''}:{axis.stop if axis.stop < size else ''}"
    return ends if axis.step == 1 else f"{ends}:{axis.step}"
