"""Keeps and measures the elements of tensors.

A small tensor's bytes are copied at once, and measured later with others of its layout. A large
one is measured at once and not copied: its storage is borrowed until something writes to it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from ..recording import NONE, Statistics
from ..torch_private import is_only_owner, unobserved
from .journal import Journal
from .layouts import (
    ADDRESS_SPACE,
    SMALL,
    Geometry,
    Layout,
    address_of,
    bytes_of,
    fingerprint,
    memory_of,
    row_major,
)
from .statistics import measure_ordinary, measure_rows

Kept = tuple[int, int, int]
"""A content; a blob that is evicted no later than its own; and the content from which a reshaped
view of it may copy its row."""

_MOST_LAYOUTS = 1 << 14
_LARGEST_SPARSE = 1 << 22
_GROUP_BYTES = 1 << 19
_UNMEASURED = (NONE, NONE, 0, np.nan, np.nan, np.nan, np.nan, NONE, NONE)
"""A row of `Contents`."""


@dataclass(slots=True)
class Blob:
    data: NDArray[np.uint8] | UntypedStorage
    nbytes: int
    contents: range
    checksum: int = 0
    """Of a borrowed storage, to notice a write that PyTorch's dispatcher never saw."""


class Vault:
    def __init__(self, journal: Journal, memory: int) -> None:
        self._journal, self._contents = journal, journal.contents
        self._largest_blob, self._flush_bytes = memory // 4, memory // 32
        self._group_bytes = min(_GROUP_BYTES, memory // 128)
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self.blobs: dict[int, Blob] = {}
        """Their ids rise with time."""
        self.nbytes = self._flushed_bytes = 0
        self._rest_blob, self._next_blob = 0, 1
        """The groups that are not full at the next flush will share one blob."""
        self._groups: list[Layout] = []
        self._measured: list[tuple[list[int], Any]] = []
        self._described: list[int] = []
        self._reshaped: list[int] = []

    def keep(self, tensor: Tensor, geometry: Geometry, memory: Any) -> Kept:
        """Takes a dense tensor as it is now. `memory` is the tracker's record of its storage."""
        layout = self._layouts.get(geometry[1:]) or self._layout(*geometry[1:])
        if not (layout.item_size and tensor.is_cpu):
            return self.keep_copy(tensor)
        storage, start = tensor.untyped_storage(), geometry[0] * layout.item_size
        if start + layout.span > storage.nbytes():
            return self.describe(tensor) if layout.size else self._add_small(layout, b"")
        if not (address := address_of(storage)):
            return self.keep_copy(tensor)
        if layout.small:
            start += address
            return self._add_small(layout, ADDRESS_SPACE[start : start + layout.span].tobytes())
        borrowed = memory.blob in self.blobs
        if memory.shared or not (layout.tight and (borrowed or 2 * layout.span >= len(storage))):
            return self._keep_compact(layout, storage, start, geometry[3], "cpu")
        data = memory_of(storage)
        if not borrowed:
            memory.blob = self._add_blob(
                storage, len(data), self._contents.count, fingerprint(data, 0)
            )
        content = self._add_large(layout, layout.type, data, memory.blob, start)
        return content, memory.blob, content

    def keep_copy(self, tensor: Tensor) -> Kept:
        """Takes a tensor whose memory cannot be read as it lies: sparse, conjugated, on a GPU."""
        if (
            tensor.is_meta
            or tensor.is_nested
            or not Layout(tensor.shape, row_major(tensor.shape), tensor.dtype).item_size
        ):
            return self.describe(tensor)
        if tensor.layout != torch.strided and tensor.numel() > _LARGEST_SPARSE:
            return self.describe(tensor)
        try:
            with unobserved():
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                copy.copy_(tensor if tensor.layout == torch.strided else tensor.to_dense())
        except RuntimeError:
            return self.describe(tensor)
        layout = self._layout(copy.shape, copy.stride(), copy.dtype)
        return self._keep_compact(layout, copy.untyped_storage(), 0, copy.dtype, str(tensor.device))

    def describe(self, tensor: Tensor) -> Kept:
        """A content that has only a type."""
        shape = () if tensor.is_nested else tuple(map(int, tensor.shape))
        layout = self._layout(shape, row_major(shape), tensor.dtype, str(tensor.device))
        content = self._next_content()
        self._described += (content, layout.type)
        return content, NONE, NONE

    def reshape(self, kept: Kept, geometry: Geometry) -> Kept:
        """The same elements from the same first one, in another shape."""
        layout = self._layouts.get(geometry[1:]) or self._layout(*geometry[1:])
        content = self._next_content()
        self._reshaped += (content, layout.type, kept[2])
        return content, kept[1], kept[2]

    def has_lost(self, kept: Kept) -> bool:
        return kept[1] not in (NONE, self._rest_blob) and kept[1] not in self.blobs

    def give_back(self, blob_id: int) -> None:
        """Stops borrowing a storage, which is about to be written to or to go unwatched."""
        blob = self.blobs.get(blob_id)
        if blob and isinstance(storage := blob.data, UntypedStorage):
            alone, data = is_only_owner(storage), memory_of(storage)
            if len(data) != blob.nbytes or fingerprint(data, 0) != blob.checksum:
                self.evict(blob_id)
            else:
                blob.data = bytes_of(storage) if alone else np.array(data)

    def give_all_back(self) -> None:
        for blob_id in list(self.blobs):
            self.give_back(blob_id)

    def evict(self, blob_id: int) -> None:
        nbytes = self.blobs.pop(blob_id).nbytes
        self.nbytes -= nbytes
        self._flushed_bytes -= nbytes

    def forget_types(self) -> None:
        self._layouts.clear()

    def flush(self) -> None:
        """Measures what is still waiting, and makes a page of all the new contents."""
        base, count = self._contents.base, self._contents.count
        if count == base:
            return
        self._seal(self._groups, self._rest_blob)
        rows = np.tile(_UNMEASURED, (count - base, 1))
        rows[:, 0] = self._layout((), (), torch.float32).type  # For a row that a signal cut short.
        for contents, measured in self._measured:
            rows[np.subtract(contents, base) if len(contents) > 1 else contents[0] - base] = (
                measured
            )
        rows[np.array(self._described[::2], np.int64) - base, 0] = self._described[1::2]
        self._copy_reshaped(rows, base)
        self._groups, self._measured, self._described, self._reshaped = [], [], [], []
        self._rest_blob, self._next_blob = self._next_blob, self._next_blob + 1
        self._flushed_bytes = self.nbytes
        columns = zip(self._contents.table.columns(), rows.T, strict=True)
        self._contents.add_page({spec.name: column.astype(spec.dtype) for spec, column in columns})

    def statistics(self, content: int) -> Statistics | None:
        """Of a content that has been flushed."""
        row = self._contents.paged_row(content)
        if row is None or row["nans"] == NONE:
            return None
        return Statistics(*(row[name].item() for name in Statistics._fields))

    def _layout(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: str = "cpu",
    ) -> Layout:
        key = (shape, strides, dtype) if device == "cpu" else (shape, strides, dtype, device)
        if key not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = Layout(shape, strides, dtype)
            layout.type = self._journal.texts[layout.text(device)]
        return self._layouts[key]

    def _next_content(self) -> int:
        content = self._contents.count
        self._contents.count = content + 1
        return content

    def _keep_compact(
        self, layout: Layout, storage: UntypedStorage, start: int, dtype: torch.dtype, device: str
    ) -> Kept:
        compact = self._layout(layout.shape, row_major(layout.shape), dtype, device)
        elements = layout.view(bytes_of(storage), 1, start) if layout.size else np.empty(0)
        if compact.span <= SMALL:
            return (*self._add_small(compact, elements.tobytes())[:2], NONE)
        if compact.span > self._largest_blob:
            return self._add_large(layout, compact.type, bytes_of(storage), NONE, start), NONE, NONE
        data = elements.copy(order="C").reshape(-1).view(np.uint8)
        blob = self._add_blob(data, len(data), self._contents.count)
        return self._add_large(compact, compact.type, data, blob, 0), blob, NONE

    def _add_small(self, layout: Layout, data: bytes) -> Kept:
        contents, group = self._contents, layout.group
        if group is None:
            group = layout.group = []
            self._groups.append(layout)
            self._count_bytes(layout.span)
        content = contents.count
        contents.count = content + 1
        group += (content, data)
        if len(group) * layout.span >= 2 * self._group_bytes:
            self._next_blob += 1
            self._seal([layout], self._next_blob - 1)
            layout.group = []
        return content, self._rest_blob, content

    def _add_large(self, layout: Layout, type_: int, data: Any, blob: int, start: int) -> int:
        content, span = self._next_content(), memoryview(data)[start : start + layout.span]
        if layout.dense and (statistics := measure_ordinary(span, layout.dtype)):
            self._measured.append(
                ([content], (type_, blob, start // layout.item_size, *statistics))
            )
        else:
            self._measured.append(([content], _rows(layout, type_, data, blob, start, 1)))
        return content

    def _add_blob(self, data: Any, nbytes: int, content: int, checksum: int = 0) -> int:
        if nbytes > self._largest_blob:
            return NONE
        blob, self._next_blob = self._next_blob, self._next_blob + 1
        self.blobs[blob] = Blob(data, nbytes, range(content, content + 1), checksum)
        self.nbytes += nbytes
        self._count_bytes(0)
        return blob

    def _count_bytes(self, waiting: int) -> None:
        self._flushed_bytes -= waiting
        if self.nbytes - self._flushed_bytes > self._flush_bytes:
            self._journal.due = 0

    def _seal(self, layouts: list[Layout], blob: int) -> None:
        """Joins the waiting bytes of these layouts into one blob, and measures them."""
        # The widest dtypes go first, so that every tensor starts at a whole element.
        groups = [
            (layout, layout.group or []) for layout in sorted(layouts, key=lambda a: -a.item_size)
        ]
        data = np.frombuffer(
            b"".join([part for _, group in groups for part in group[1::2]]), np.uint8
        )
        self.blobs[blob] = Blob(data, len(data), range(self._contents.base, self._contents.count))
        self.nbytes += len(data)
        start = 0
        for layout, group in groups:
            layout.group = None
            if contents := group[::2]:
                self._measured.append(
                    (contents, _rows(layout, layout.type, data, blob, start, len(contents)))
                )
                start += len(contents) * layout.span
        self._count_bytes(0)

    def _copy_reshaped(self, rows: NDArray[np.float64], base: int) -> None:
        contents, types, sources = np.array(self._reshaped, np.int64).reshape(-1, 3).T
        recent = sources >= base
        rows[contents[recent] - base] = rows[sources[recent] - base]
        for content, source in zip(
            contents[~recent].tolist(), sources[~recent].tolist(), strict=True
        ):
            if row := self._contents.paged_row(source):
                rows[content - base] = list(row.values())
        rows[contents - base, 0] = types


def _rows(
    layout: Layout, type_: int, data: NDArray[np.uint8], blob: int, start: int, count: int
) -> NDArray[np.float64]:
    """Rows of `Contents` for tensors whose spans follow one another in `data`."""
    rows = np.empty((count, len(_UNMEASURED)))
    rows[:, :2] = type_, blob
    rows[:, 2] = (start + np.arange(count) * layout.span) // layout.item_size
    elements, repeats = layout.rows(data, count, start) if layout.size else (rows[:, :0], 1)
    rows[:, 3:] = measure_rows(elements, layout.dtype)
    if repeats != 1:
        with np.errstate(over="ignore"):
            rows[:, 6:] *= math.sqrt(repeats), repeats, repeats
    return rows
