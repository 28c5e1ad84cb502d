"""Keeps and measures the elements of tensors.

A small tensor's bytes are copied at once, and measured later with others of its layout. A large
one is measured at once and not copied: its storage is borrowed until something writes to it.
"""

import math
from ctypes import string_at
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from ..recording import NONE, Statistics
from ..torch_private import is_only_owner, unobserved
from .journal import Journal
from .layouts import Geometry, Layout, address_of, bytes_of, fingerprint, row_major
from .statistics import measure, measure_rows

Kept = tuple[int, int, int]
"""A content; its blob; and the content that a reshaped view of it may copy its row from."""

_SMALL = 1 << 15
_MOST_LAYOUTS = 1 << 14
_LARGEST_SPARSE = 1 << 22
_UNMEASURED = (np.nan, np.nan, np.nan, np.nan, NONE, NONE)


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
        self._largest_blob = memory // 4
        self._batch_limit = min(memory // 32, 1 << 21)
        self._layouts: dict[tuple[Any, ...], tuple[Layout, int]] = {}
        self.blobs: dict[int, Blob] = {}
        """Oldest first."""
        self.nbytes = 0
        self._batch_blob, self._next_blob = 0, 1
        self._batch: dict[tuple[Layout, int], list[Any]] = {}
        """For each layout and type: a content, its bytes, the next content, its bytes..."""
        self._new_bytes = 0
        self._measured: list[tuple[float, ...]] = []
        self._reshaped: list[int] = []

    def keep(self, tensor: Tensor, geometry: Geometry, memory: Any) -> Kept:
        """Takes a dense tensor as it is now. `memory` is the tracker's record of its storage."""
        form = self._layouts.get(geometry[1:]) or self._layout(*geometry[1:])
        layout = form[0]
        if not (layout.item_size and tensor.is_cpu) or tensor.is_conj() or tensor.is_neg():
            return self.keep_copy(tensor)
        storage, start = tensor.untyped_storage(), geometry[0] * layout.item_size
        if start + layout.span > storage.nbytes() and layout.span:
            return self.describe(tensor)
        if not (address := address_of(storage)) and layout.span:
            return self.keep_copy(tensor)
        if layout.span <= _SMALL and layout.tight:
            content = self._add_small(form, string_at(address + start, layout.span))
            return content, self._batch_blob, content
        borrowed = memory.blob in self.blobs
        if memory.shared or not (layout.tight and (borrowed or 2 * layout.span >= len(storage))):
            return self._keep_compact(layout, storage, start, geometry[3], "cpu")
        data = bytes_of(storage)
        if not borrowed:
            memory.blob = self._add_blob(storage, len(data), fingerprint(data, 0))
        content = self._add_large(form, data, memory.blob, start)
        return content, memory.blob, content

    def keep_copy(self, tensor: Tensor) -> Kept:
        """Takes a tensor whose memory cannot be read as it lies: sparse, conjugated, on a GPU."""
        if (
            tensor.is_meta
            or tensor.is_nested
            or not self._layout((), (), tensor.dtype)[0].item_size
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
        layout = Layout(copy.shape, copy.stride(), copy.dtype)
        return self._keep_compact(layout, copy.untyped_storage(), 0, copy.dtype, str(tensor.device))

    def describe(self, tensor: Tensor) -> Kept:
        """A content that has only a type."""
        shape = () if tensor.is_nested else tuple(map(int, tensor.shape))
        _, type_ = self._layout(shape, row_major(shape), tensor.dtype, str(tensor.device))
        content = self._next_content()
        self._measured.append((content, type_, NONE, 0, *_UNMEASURED))
        return content, NONE, NONE

    def reshape(self, kept: Kept, geometry: Geometry) -> Kept:
        """The same elements from the same first one, in another shape."""
        form = self._layouts.get(geometry[1:]) or self._layout(*geometry[1:])
        content = self._next_content()
        self._reshaped += (content, form[1], kept[2])
        return content, kept[1], kept[2]

    def has_lost(self, kept: Kept) -> bool:
        return kept[1] not in (NONE, self._batch_blob) and kept[1] not in self.blobs

    def give_back(self, blob_id: int) -> None:
        """Stops borrowing a storage, which is about to be written to or to go unwatched."""
        blob = self.blobs.get(blob_id)
        if blob and isinstance(storage := blob.data, UntypedStorage):
            alone, data = is_only_owner(storage), bytes_of(storage)
            if len(data) != blob.nbytes or fingerprint(data, 0) != blob.checksum:
                self.evict(blob_id)
            else:
                blob.data = data if alone else data.copy()

    def give_all_back(self) -> None:
        for blob_id in list(self.blobs):
            self.give_back(blob_id)

    def evict(self, blob_id: int) -> None:
        self.nbytes -= self.blobs.pop(blob_id).nbytes

    def forget_types(self) -> None:
        self._layouts.clear()

    def flush(self) -> None:
        """Measures the small tensors, and makes a page of all the new contents."""
        base, count = self._contents.base, self._contents.count
        self._new_bytes = 0
        if count == base:
            return
        # type, blob and offset, then the statistics. A signal may have left a row unfilled.
        rows = np.tile(
            (self._layout((), (), torch.float32)[1], NONE, 0, *_UNMEASURED), (count - base, 1)
        )
        if self._measured:
            measured = np.array(self._measured)
            rows[measured[:, 0].astype(np.int64) - base] = measured[:, 1:]
        self._measure_batch(rows, base)
        self._copy_reshaped(rows, base)
        self._measured, self._reshaped = [], []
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
    ) -> tuple[Layout, int]:
        key = (shape, strides, dtype) if device == "cpu" else (shape, strides, dtype, device)
        if key not in self._layouts:
            if len(self._layouts) > _MOST_LAYOUTS:
                self._layouts.clear()
            layout = Layout(shape, strides, dtype)
            self._layouts[key] = layout, self._journal.texts[layout.text(device)]
        return self._layouts[key]

    def _next_content(self) -> int:
        content = self._contents.count
        self._contents.count = content + 1
        return content

    def _keep_compact(
        self, layout: Layout, storage: UntypedStorage, start: int, dtype: torch.dtype, device: str
    ) -> Kept:
        form = self._layout(layout.shape, row_major(layout.shape), dtype, device)
        elements = layout.view(bytes_of(storage), 1, start) if layout.size else np.empty(0)
        if form[0].span <= _SMALL:
            return self._add_small(form, elements.tobytes()), self._batch_blob, NONE
        if form[0].span > self._largest_blob:
            return self._add_large((layout, form[1]), bytes_of(storage), NONE, start), NONE, NONE
        data = elements.copy(order="C").reshape(-1).view(np.uint8)
        blob = self._add_blob(data, len(data))
        return self._add_large(form, data, blob, 0), blob, NONE

    def _add_small(self, form: tuple[Layout, int], data: bytes) -> int:
        content = self._contents.count
        self._contents.count = content + 1
        batch = self._batch.get(form)
        if batch is None:
            self._batch[form] = [content, data]
        else:
            batch += (content, data)
        self._new_bytes += form[0].span
        if self._new_bytes > self._batch_limit:
            self._journal.due = 0
        return content

    def _add_large(
        self, form: tuple[Layout, int], data: NDArray[np.uint8], blob: int, start: int
    ) -> int:
        layout, type_ = form
        rows, repeats = layout.rows(data, 1, start)
        statistics = _repeated(np.array([measure(rows[0], layout.dtype)]), repeats)[0]
        content = self._next_content()
        self._measured.append((content, type_, blob, start // layout.item_size, *statistics))
        return content

    def _add_blob(self, data: Any, nbytes: int, checksum: int = 0) -> int:
        if nbytes > self._largest_blob:
            return NONE
        blob, self._next_blob = self._next_blob, self._next_blob + 1
        content = self._contents.count
        self.blobs[blob] = Blob(data, nbytes, range(content, content + 1), checksum)
        self.nbytes += nbytes
        # Borrowing costs no copy, so it need not be tidied after as often.
        self._new_bytes += nbytes if self.nbytes > self._largest_blob else 0
        if self._new_bytes > self._batch_limit:
            self._journal.due = 0
        return blob

    def _measure_batch(self, rows: NDArray[np.float64], base: int) -> None:
        # The widest dtypes go first, so that every tensor starts at a whole element.
        groups = sorted(self._batch.items(), key=lambda group: -group[0][0].item_size)
        data = np.frombuffer(b"".join([b for _, batch in groups for b in batch[1::2]]), np.uint8)
        start = 0
        for (layout, type_), batch in groups:
            where = np.array(batch[::2]) - base
            rows[where, :2] = type_, self._batch_blob
            rows[where, 2] = (start + np.arange(len(where)) * layout.span) // layout.item_size
            if layout.size:
                elements, repeats = layout.rows(data, len(where), start)
            else:
                elements, repeats = np.empty((len(where), 0)), 1
            rows[where, 3:] = _repeated(measure_rows(elements, layout.dtype), repeats)
            start += len(where) * layout.span
        if groups:
            self.blobs[self._batch_blob] = Blob(data, len(data), range(base, base + len(rows)))
            self.nbytes += len(data)
            self._batch = {}
            self._batch_blob, self._next_blob = self._next_blob, self._next_blob + 1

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


def _repeated(statistics: NDArray[np.float64], repeats: int) -> NDArray[np.float64]:
    if repeats != 1:
        with np.errstate(over="ignore"):
            statistics[:, 3:] *= math.sqrt(repeats), repeats, repeats
    return statistics
