"""Files values under the tensors that hold them.

Ids of tensors are reused, and a tensor's own attributes go into its copies and pickles. So what is
known hangs on the storage, and on a `Handle` for as long as a tensor is known to stay where it is.
"""

from operator import attrgetter
from typing import Any
from weakref import getweakrefs

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...store import NONE
from ...torch_private import (
    impl_address,
    is_jit_tracing,
    is_plain,
    jit_tracing_suspended,
    past_overrides,
    unwrapped,
)
from ..journal.journal import Journal
from ..vault.layouts import Geometry, Layout
from ..vault.vault import Kept, Vault
from .storages import (
    NEVER,
    DroppedHandle,
    DroppedTemporary,
    Entry,
    Handle,
    Memory,
    Temporary,
    checksum_of,
    new_entry,
    new_memory,
)
from .unused import Origin, Unused

ATTRIBUTE = "_gradwalk"
"""Of a storage."""


class Ledger:
    def __init__(self, journal: Journal, vault: Vault) -> None:
        self._vault, self._values, self._layout_of = vault, journal.values, vault.layouts.of
        self._handles: set[Handle] = set()
        """Emptied whenever a tensor may get other memory or another geometry with no step."""
        self._release = self._handles.discard
        self._temporaries: set[Temporary] = set()
        self._release_temporary = self._temporaries.discard
        self._owner = object()
        self._storages = self._storages_forgotten = 0
        self._clock = self._doubted = self._forgotten = 0
        self._opaque = WeakIdKeyDictionary()
        """Tensors with no storage of their own, such as sparse ones."""
        self.saw_complex = False

    def label(self, tensor: Tensor) -> Entry:
        """Where the tensor's name is kept, whether or not it has a value yet."""
        if type(handle := tensor.__weakref__) is Handle:  # pyright: ignore
            return handle.entry
        tensor = unwrapped(tensor)
        memory, geometry = self._locate(tensor)
        entry = self._find(tensor, memory, geometry)
        return entry or self._file_without_handle(tensor, memory, new_entry(geometry))

    def rename(self, entry: Entry, name: int, flags: int = 0) -> None:
        entry.name = name
        entry.flags |= flags
        if entry.value != NONE:
            self._values.set(entry.value, "name", name)
            if flags:
                self._values.set(entry.value, "flags", entry.flags)

    def let_go(self, *moving: Tensor) -> None:
        """Drops the weak references to tensors: each must be found by its storage again.
        Those that are `moving` are forgotten if they have no storage."""
        for tensor in moving:
            self._opaque.pop(tensor, None)
        self._adopt_temporaries()
        with past_overrides():
            for handle in list(self._handles):
                handle.__class__ = DroppedHandle
                if (tensor := handle()) is not None:
                    handle.memory.tensors[impl_address(tensor)] = handle.entry
        self._handles.clear()

    def doubt(self) -> None:
        """Rows or elements were dropped: each tensor's next use must check for its own."""
        self.let_go()
        self._doubted = self._clock = self._clock + 1

    def forget(self) -> None:
        """The script ran unwatched, so only names still hold."""
        self.doubt()
        self._forgotten, self._storages_forgotten = self._clock, self._storages

    def _locate(self, tensor: Tensor, fresh: bool = False) -> tuple[Memory | None, Any]:
        """A `fresh` tensor is one that a step has filled, unless its storage is known already."""
        if is_jit_tracing():
            with jit_tracing_suspended():
                return self._locate(tensor, fresh)
        if self._temporaries:
            self._adopt_temporaries()
        try:
            if not (type(tensor) is Tensor or is_plain(tensor)):
                return None, None
            layout = self._layout_of(tensor.shape, tensor.stride(), tensor.dtype)
            offset, storage = tensor.storage_offset(), tensor.untyped_storage()
        except RuntimeError:
            return None, None
        geometry: Any = (offset, layout) if offset else layout.at_start
        memory = getattr(storage, ATTRIBUTE, None)
        if memory is None or memory.owner is not self._owner:
            self._storages += 1
            setattr(storage, ATTRIBUTE, memory := new_memory(self._owner, self._storages, tensor))
            memory.unused = Unused(Origin.OUTSIDE)
            if fresh:
                memory.note_use(tensor, geometry)
            if not storage.resizable() and tensor.is_cpu:
                memory.shared = True
                memory.promised = NONE
            if layout.dtype.is_complex or (not fresh and tensor.is_neg()):
                self.saw_complex = True
        elif memory.id <= self._storages_forgotten and memory.written < self._forgotten:
            memory.written = self._forgotten
            memory.changed_unseen()
        return memory, geometry

    def _find(self, tensor: Tensor, memory: Memory | None, geometry: Any) -> Entry | None:
        if memory is None:
            return self._opaque.get(tensor)
        handle = _handle_of(tensor)
        entry = memory.tensors.get(impl_address(tensor))
        if handle is not None and handle.memory is memory:
            entry = handle.entry
        if entry is None or entry.geometry != geometry:
            entry = None if has_lazy_sign(tensor) else memory.by_geometry.get(geometry)
            if entry is not None:
                self._file_without_handle(tensor, memory, entry)
        return entry

    def _file(self, tensor: Tensor, memory: Memory | None, entry: Entry) -> Entry:
        """The entry must have a value, and be as sure as the last `doubt` demands."""
        if memory is None:
            return self._file_without_handle(tensor, memory, entry)
        handle = _handle_of(tensor) or Handle(tensor, self._release)
        handle.entry = entry
        handle.memory = memory
        self._handles.add(handle)
        return entry

    def _file_without_handle(self, tensor: Tensor, memory: Memory | None, entry: Entry) -> Entry:
        if handle := _handle_of(tensor):
            self._release(handle)
            handle.__class__ = DroppedHandle
        if memory is None:
            self._opaque[tensor] = entry
        else:
            memory.tensors[impl_address(tensor)] = entry
        return entry

    def _add_ordinary(
        self, tensor: Tensor, memory: Memory, geometry: Geometry, kept: Kept, step: int
    ) -> Entry:
        """`_add` for a tensor that is measured, has no name or lazy sign, and shares no memory."""
        values, entry = self._values, Entry()
        entry.value = value = values.count
        values.count = value + 1
        values.hot += (step, kept[0], NONE, memory.id, 0)
        entry.geometry = geometry
        entry.kept = kept
        entry.seen = entry.valid = self._clock
        entry.measured = True
        entry.checksum = None
        entry.flags = 0
        entry.name = NONE
        entry.aliases = ()
        entry.requires_grad = False
        memory.by_geometry.setdefault(geometry, entry)
        if (handle := tensor.__weakref__) is None:  # pyright: ignore
            self._handles.add(handle := Handle(tensor, self._release))
        elif type(handle) is not Handle:
            return self._file(tensor, memory, entry)
        handle.entry = entry
        handle.memory = memory
        return entry

    def _add_temporary(
        self, tensor: Tensor, storage: int, layout: Layout, kept: Kept, step: int
    ) -> int:
        values, temporary = self._values, Temporary(tensor, self._release_temporary)
        temporary.value = value = values.count
        values.count = value + 1
        values.hot += (step, kept[0], NONE, storage, 0)
        temporary.geometry = layout.at_start
        temporary.kept = kept
        temporary.storage = storage
        self._temporaries.add(temporary)
        return value

    def _adopt_temporaries(self) -> None:
        """Files them under their storages, as any other tensor is."""
        living = []
        for found in sorted(self._temporaries, key=attrgetter("value")):
            found.__class__ = DroppedTemporary
            if (tensor := found()) is not None:
                living.append((tensor, found.value, found.kept, found.storage))
        self._temporaries.clear()
        with past_overrides():
            for tensor, value, kept, storage in living:
                memory, geometry = self._locate(tensor, fresh=True)
                assert memory is not None
                entry = new_entry(geometry)
                entry.value, entry.kept, entry.measured, memory.id = value, kept, True, storage
                entry.seen = entry.valid = self._clock
                memory.by_geometry.setdefault(geometry, entry)
                self._file(tensor, memory, entry)

    def _add(self, tensor: Tensor, memory: Memory | None, entry: Entry, step: int) -> Entry:
        """Makes a value of an entry."""
        entry.seen = self._clock
        if memory is None:
            storage = self._storages = self._storages + 1
        else:
            storage = memory.id
            if entry.measured and not memory.shared:
                entry.valid = self._clock
            # The elements of a conjugated view are not those that its geometry shows.
            if not (self.saw_complex and has_lazy_sign(tensor)):
                memory.by_geometry.setdefault(entry.geometry, entry)
        values = self._values
        entry.value = value = values.count
        values.count = value + 1
        values.hot += (step, entry.kept[0], entry.name, storage, entry.flags)
        return self._file(tensor, memory, entry)

    def _measure(self, entry: Entry, tensor: Tensor, memory: Memory) -> None:
        # First, so that a change during the copying shows at the next read.
        entry.checksum = checksum_of(tensor, entry.geometry) if memory.shared else None
        entry.measured, entry.source = True, None
        twin = memory.by_geometry.get(entry.geometry)
        if self.saw_complex and has_lazy_sign(tensor):
            entry.kept = self._vault.keep_copy(tensor)
        elif twin is not None and memory.written <= twin.valid >= self._doubted:
            entry.kept = twin.kept
        else:
            entry.kept = self._vault.keep(tensor, entry.geometry, memory)
            if twin is not None and twin is not entry and twin.valid != NEVER:
                del memory.by_geometry[entry.geometry]

    def _leave_unmeasured(self, entry: Entry, tensor: Tensor, memory: Memory) -> None:
        """Until a step computes with it."""
        entry.kept = self._vault.describe(tensor)
        if memory.unused:
            entry.flags |= memory.unused.origin.value
        if memory.shared and memory.promised == NONE:
            entry.checksum = checksum_of(tensor, entry.geometry)

    def _keep_opaque(self, tensor: Tensor) -> Kept:
        sparse = is_plain(tensor) and tensor.layout != torch.strided
        return self._vault.keep_copy(tensor) if sparse else self._vault.describe(tensor)

    def _note_write(self, memory: Memory, value: int, place: Geometry | None) -> None:
        self._clock += 1
        memory.note_write(self._clock, value, place, self._doubted)


def _handle_of(tensor: Tensor) -> Handle | None:
    """Also where a weak reference of the script's comes first."""
    first = tensor.__weakref__  # pyright: ignore
    if first is None or type(first) is Handle:
        return first
    return next((found for found in getweakrefs(tensor) if type(found) is Handle), None)


def has_lazy_sign(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()
