"""Keeps and measures the elements of tensors.

A small tensor's bytes are copied at once, and measured later with others of its layout. A large
one is measured at once and not copied: its storage is borrowed until something writes to it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from ...store import NONE, Statistics
from ...torch_private import is_only_owner, unobserved
from ..journal.journal import Journal
from .arena import Arena, by_layout
from .layouts import (
    ADDRESS_SPACE,
    SMALL,
    Geometry,
    StorageBytes,
    TensorLayout,
    address_of,
    fingerprint,
    layout_of,
    memory_of,
    row_major,
)
from .statistics import OF_NOTHING, measure_ordinary, measure_some

Kept = tuple[int, int, int, int]
"""Where a value's elements went. A named tuple would take too long to make.

0. Its row of `Contents`.
1. A blob whose eviction means that the elements may be lost.
2. The content whose statistics a reshaped view can share, or NONE.
3. Its first byte in the arena, or NONE if it does not lie there with its own strides.
"""

_LARGEST_SPARSE = 1 << 22
_ADDED_ALIKE = ("float32", "float64")
"""By NumPy and by PyTorch."""
_ARENA_BYTES = 1 << 23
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
        self._journal, self._contents, self._texts = journal, journal.contents, journal.texts
        self._largest_blob = memory // 4
        self._arena = Arena(min(_ARENA_BYTES, memory // 128))
        self.blobs: dict[int, Blob] = {}
        """Their ids rise with time."""
        self.nbytes = self.allowance = 0
        """Once it holds more than its allowance, the recorder must tidy up."""
        self._arena_blob, self._next_blob = 0, 1
        """The ids for what is in the arena now, and for the next other blob."""
        self._sealed: list[tuple[int, list[Any]]] = []
        """The blobs made from the arena since the last flush, each with its `Arena.copies`."""
        self._measured: list[tuple[Any, Any]] = []
        """Contents that were measured at once, with their rows."""
        self._described: list[int] = []
        self._reshaped: list[Any] = []
        """Flat triples: a content, its layout, and the content whose statistics it shares."""

    def keep(self, tensor: Tensor, geometry: Geometry, memory: Any) -> Kept:
        """Takes a dense tensor as it is now. `memory` is the ledger's record of its storage."""
        offset, layout = geometry
        if not (layout.item_size and tensor.is_cpu):
            return self.keep_copy(tensor)
        storage, start, span = tensor.untyped_storage(), offset * layout.item_size, layout.span
        if not span:
            return self._keep_empty(layout)
        if start + span > storage.nbytes():
            return self.describe(tensor)
        if not (address := address_of(storage)):
            return self.keep_copy(tensor)
        address += start
        # What lies between or beside the elements is saved too, so steps must have used it all.
        if layout.small and (layout.dense or not memory.unused):
            return self.copy(layout, ADDRESS_SPACE[address : address + span])
        borrowed = memory.blob in self.blobs
        is_worth_borrowing = layout.tight and (borrowed or 2 * span >= len(storage))
        if memory.shared or memory.unused or not is_worth_borrowing:
            return self._keep_compact(layout, ADDRESS_SPACE[address : address + span])
        data = memory_of(storage)
        if not borrowed:
            memory.blob = self._add_blob(storage, len(data), self._contents.count)
        content = self._add_large(layout, layout.text(), data, memory.blob, start)
        if not borrowed and memory.blob != NONE:
            # Only now, because measuring has brought it into the cache.
            self.blobs[memory.blob].checksum = fingerprint(data, 0)
        return content, memory.blob, content, NONE

    def keep_copy(self, tensor: Tensor) -> Kept:
        """Takes a tensor whose memory cannot be read as it lies: sparse, conjugated, on a GPU."""
        is_absent = tensor.is_meta or tensor.is_nested
        if is_absent or not row_major(tensor.shape, tensor.dtype).item_size:
            return self.describe(tensor)
        try:
            with unobserved():
                if tensor.layout != torch.strided and tensor.numel() > _LARGEST_SPARSE:
                    return self._measure_sparse(tensor)
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                copy.copy_(tensor if tensor.layout == torch.strided else tensor.to_dense())
        except RuntimeError:
            return self.describe(tensor)
        layout = layout_of(copy.shape, copy.stride(), copy.dtype)
        kept = self._keep_compact(layout, memory_of(copy.untyped_storage()))
        if not tensor.is_cpu:
            self._set_type(kept[0], tensor)
        return kept

    def describe(self, tensor: Tensor) -> Kept:
        """A content that has only a type."""
        content = self._next_content()
        self._set_type(content, tensor)
        return content, NONE, NONE, NONE

    def reshape(self, kept: Kept, layout: TensorLayout) -> Kept:
        """The same elements from the same first one, in another shape."""
        content = self._next_content()
        self._reshaped += (content, layout, kept[2])
        return content, kept[1], kept[2], kept[3]

    def part_of(
        self, kept: Kept, whole: TensorLayout, offset: int, layout: TensorLayout
    ) -> Kept | None:
        """A view, `offset` elements into a span that is still in the arena."""
        start = offset * layout.item_size
        if kept[1] != self._arena_blob or kept[3] == NONE:
            return None
        # What lies in the gaps of a span may have been written to since it was copied.
        if not (whole.dense and layout.span and 0 <= start <= whole.span - layout.span):
            return None
        content = self._next_content()
        self._arena.copies += (content, layout, kept[3] + start)
        return content, kept[1], content, kept[3] + start

    def add_up(self, terms: list[Kept], layout: TensorLayout) -> Kept | None:
        """The sum of tensors of one layout, if they are all still in the arena."""
        arena = self._arena
        if not (layout.dense and layout.name in _ADDED_ALIKE):
            return None
        starts = [term[3] for term in terms if term[1] == self._arena_blob and term[3] != NONE]
        if len(starts) < len(terms) or arena.filled + layout.padded > arena.room:
            return None
        kept = self.copy(layout, arena.buffer[starts[0] : starts[0] + layout.span])
        total = np.frombuffer(arena.buffer, layout.bits, layout.size, kept[3])
        with np.errstate(all="ignore"):
            for start in starts[1:]:
                total += np.frombuffer(arena.buffer, layout.bits, layout.size, start)
        return kept

    def has_lost(self, kept: Kept) -> bool:
        return kept[1] not in (NONE, self._arena_blob) and kept[1] not in self.blobs

    def give_back(self, blob_id: int) -> None:
        """Stops borrowing a storage, which is about to be written to or to go unwatched."""
        blob = self.blobs.get(blob_id)
        if blob and isinstance(storage := blob.data, UntypedStorage):
            alone, data = is_only_owner(storage), memory_of(storage)
            if len(data) != blob.nbytes or fingerprint(data, 0) != blob.checksum:
                self.evict(blob_id)
            else:
                blob.data = np.asarray(StorageBytes(storage)) if alone else np.array(data)

    def give_all_back(self) -> None:
        for blob_id in list(self.blobs):
            self.give_back(blob_id)

    def evict(self, blob_id: int) -> None:
        self.nbytes -= self.blobs.pop(blob_id).nbytes

    def flush(self) -> None:
        """Measures what is still waiting, and makes a page of all the new contents."""
        base, count = self._contents.base, self._contents.count
        if count == base:
            return
        self._seal()
        rows = np.tile(_UNMEASURED, (count - base, 1))
        # A signal may have interrupted a step before it gave its content a type.
        rows[:, 0] = self._texts[layout_of((), (), torch.float32).text()]
        for contents, measured in chain(self._measured, self._measure_sealed()):
            rows[contents - base] = measured
        rows[np.array(self._described[::2], np.int64) - base, 0] = self._described[1::2]
        self._copy_reshaped(rows, base)
        self._sealed, self._measured, self._described, self._reshaped = [], [], [], []
        columns = zip(self._contents.table.columns(), rows.T, strict=True)
        self._contents.add_page({spec.name: column.astype(spec.dtype) for spec, column in columns})

    def statistics(self, content: int) -> Statistics | None:
        """Of a content that has been flushed."""
        row = self._contents.paged_row(content)
        if row is None or row["nans"] == NONE:
            return None
        return Statistics(*(row[name].item() for name in Statistics._fields))

    def _measure_sparse(self, tensor: Tensor) -> Kept:
        """Statistics without elements, from the stored values and a zero for all the others."""
        stored, size = stored_values(tensor).cpu().flatten(), tensor.numel()
        values = torch.cat([stored, stored.new_zeros(int(len(stored) < size))])
        layout, data = row_major(values.shape, values.dtype), memory_of(values.untyped_storage())
        row = _rows(layout, NONE, data, NONE, np.array([0]))[0]
        row[5] *= (len(values) - row[7:].sum()) / max(size - row[7:].sum(), 1)  # The mean.
        kept = self.describe(tensor)
        self._measured.append((kept[0], row))
        return kept

    def _set_type(self, content: int, tensor: Tensor) -> None:
        shape = () if tensor.is_nested else tuple(map(int, tensor.shape))
        text = row_major(shape, tensor.dtype).text(str(tensor.device))
        self._described += (content, self._texts[text])

    def _next_content(self) -> int:
        content = self._contents.count
        self._contents.count = content + 1
        return content

    def _keep_compact(self, layout: TensorLayout, span: memoryview) -> Kept:
        """Copies the elements of a span in row-major order, without the gaps between them."""
        compact = row_major(layout.shape, layout.dtype)
        if not compact.span:
            return self._keep_empty(compact)
        elements = np.ndarray(layout.shape, layout.bits, span, 0, layout.byte_strides)
        if compact.span <= SMALL:
            content, blob, _, _ = self.copy(compact, elements.tobytes())
            return content, blob, NONE, NONE
        if compact.span > self._largest_blob:
            return self._add_large(layout, compact.text(), span, NONE, 0), NONE, NONE, NONE
        data = elements.copy(order="C").reshape(-1).view(np.uint8)
        blob = self._add_blob(data, len(data), self._contents.count)
        return self._add_large(compact, compact.text(), data, blob, 0), blob, NONE, NONE

    def _keep_empty(self, layout: TensorLayout) -> Kept:
        content, type_ = self._next_content(), self._texts[layout.text()]
        self._measured.append((content, (type_, self._arena_blob, 0, *OF_NOTHING)))
        return content, self._arena_blob, content, NONE

    def copy(self, layout: TensorLayout, data: bytes | memoryview) -> Kept:
        """Takes a small span as it lies."""
        arena = self._arena
        start = arena.filled
        if (stop := start + layout.padded) > arena.room:
            self._seal()
            arena.renew(layout.padded)
            return self.copy(layout, data)
        # The padding is saved too, so it must not show what the memory held before.
        arena.buffer[start:stop] = b"".join((data, layout.padding)) if layout.padding else data
        arena.filled = stop
        content = self._contents.count
        self._contents.count = content + 1
        arena.copies += (content, layout, start)
        return content, self._arena_blob, content, start

    def _add_large(self, layout: TensorLayout, text: str, data: Any, blob: int, start: int) -> int:
        content, span = self._next_content(), memoryview(data)[start : start + layout.span]
        type_ = self._texts[text]
        if layout.dense and (statistics := measure_ordinary(span, layout.name)):
            self._measured.append((content, (type_, blob, start // layout.item_size, *statistics)))
        else:
            self._measured.append((content, _rows(layout, type_, data, blob, np.array([start]))[0]))
        return content

    def _add_blob(self, data: Any, nbytes: int, content: int) -> int:
        if nbytes > self._largest_blob:
            return NONE
        blob, self._next_blob = self._next_blob, self._next_blob + 1
        self.blobs[blob] = Blob(data, nbytes, range(content, content + 1))
        self.nbytes += nbytes
        self._flush_if_due()
        return blob

    def _flush_if_due(self) -> None:
        if self.nbytes > self.allowance:
            self._journal.due = 0

    def _seal(self) -> None:
        """Makes a blob of what is in the arena."""
        (data, copies), blob = self._arena.take(), self._arena_blob
        self._arena_blob, self._next_blob = self._next_blob, self._next_blob + 1
        first = copies[0] if copies else self._contents.count
        self.blobs[blob] = Blob(data, len(data), range(first, self._contents.count))
        self.nbytes += len(data)
        if copies:
            self._sealed.append((blob, copies))
        self._flush_if_due()

    def _measure_sealed(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        for blob, copies in self._sealed:
            for layout, contents, starts in by_layout(copies):
                type_ = self._texts[layout.text()]
                yield contents, _rows(layout, type_, self.blobs[blob].data, blob, starts)

    def _copy_reshaped(self, rows: NDArray[np.float64], base: int) -> None:
        contents, sources = (np.array(self._reshaped[at::3], np.int64) for at in (0, 2))
        layouts = self._reshaped[1::3]
        types = {layout: self._texts[layout.text()] for layout in dict.fromkeys(layouts)}
        recent = sources >= base
        rows[contents[recent] - base] = rows[sources[recent] - base]
        for content, source in np.stack((contents, sources), 1)[~recent].tolist():
            if row := self._contents.paged_row(source):
                rows[content - base] = list(row.values())
        rows[contents - base, 0] = list(map(types.get, layouts))


def stored_values(tensor: Tensor) -> Tensor:
    """Of a sparse tensor, with those of one place added up. Of a dense one, all."""
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _rows(
    layout: TensorLayout, type_: int, data: Any, blob: int, starts: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Rows of `Contents` for the tensors that start at these bytes of `data`."""
    tensors, repeats = layout.everywhere(data)
    rows = np.empty((len(starts), len(_UNMEASURED)))
    rows[:, 0], rows[:, 1], rows[:, 2] = type_, blob, starts // layout.item_size
    rows[:, 3:] = measure_some(tensors, starts, layout.name)
    if repeats != 1:
        with np.errstate(over="ignore"):
            rows[:, 6:] *= math.sqrt(repeats), repeats, repeats
    return rows
