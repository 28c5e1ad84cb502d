"""Knows which value each live tensor holds.

Ids of tensors are reused, weak references to them break `swap_tensors`, and version counters miss
writes through `.data`. So what is known hangs on the storage, and writes are tracked here.
"""

from typing import Any

import torch
from torch import Tensor

from ..recording import NONE, Event, ValueFlag
from ..torch_private import impl_address, is_leaf, is_plain, unwrapped, version_of
from .journal import Journal
from .layouts import Geometry
from .memory import NEVER, Entry, Handle, Memory, checksum_of
from .scopes import Scopes
from .vault import Kept, Vault

_ATTRIBUTE = "_gradwalk"
_LEAF = ValueFlag.LEAF.value
_UNINITIALISED = ValueFlag.UNINITIALISED.value
_MOST_GEOMETRIES = 1 << 10
_MOST_OPAQUE = 1 << 14
_CHEAP_TO_REFRESH = 1 << 12


class Tracker:
    def __init__(self, journal: Journal, vault: Vault, scopes: Scopes) -> None:
        self._journal, self._vault, self._scopes = journal, vault, scopes
        self._values, self._layouts = journal.values, vault.layouts
        self._handles: set[Handle] = set()
        """Emptied whenever a tensor may get other memory or another geometry with no step."""
        self._release = self._handles.discard
        self._owner = object()
        self._storages = 0
        self._clock = self._doubted = self._forgotten = 0
        self._opaque: dict[int, Entry] = {}
        """Tensors with no storage of their own, such as sparse ones."""
        self.saw_complex = False
        self.saw_threads = False

    def read(self, tensor: Tensor, computing: bool = True) -> Entry:
        """The tensor's present value. Unless `computing`, its elements may stay unread."""
        handle = tensor.__weakref__
        if type(handle) is Handle and not (
            self.saw_threads and version_of(tensor) > handle.memory.version
        ):
            entry = handle.entry
            if handle.memory.written <= entry.valid:
                return entry
            return self._look_again(tensor, handle.memory, entry, computing)
        tensor = unwrapped(tensor)
        memory, geometry = self._locate(tensor)
        if self.saw_threads and memory is not None:
            self._look_for_a_threads_write(tensor, memory)
        entry = self._find(tensor, memory, geometry) or Entry(geometry)
        if memory is None or not memory.written <= entry.valid >= self._doubted:
            entry = self._look_again(tensor, memory, entry, computing)
        return self._file(tensor, memory, entry, with_handle=True)

    def peek(self, tensor: Tensor) -> Entry | None:
        """The value that the tensor held when it was last seen."""
        if type(handle := tensor.__weakref__) is Handle:
            return handle.entry
        tensor = unwrapped(tensor)
        entry = self._find(tensor, *self._locate(tensor))
        return entry if entry and entry.value != NONE and entry.seen >= self._forgotten else None

    def last_value(self, tensor: Tensor) -> int:
        entry = self.peek(tensor)
        return entry.value if entry else NONE

    def label(self, tensor: Tensor) -> Entry:
        """Where the tensor's name is kept, whether or not it has a value yet."""
        if type(handle := tensor.__weakref__) is Handle:
            return handle.entry
        tensor = unwrapped(tensor)
        memory, geometry = self._locate(tensor)
        entry = self._find(tensor, memory, geometry)
        return entry or self._file(tensor, memory, Entry(geometry))

    def rename(self, entry: Entry, name: int, flags: int = 0) -> None:
        entry.name = name
        entry.flags |= flags
        if entry.value != NONE:
            self._values.set(entry.value, "name", name)
            if flags:
                self._values.set(entry.value, "flags", entry.flags)

    def note_requires_grad(self, entry: Entry, tensor: Tensor) -> None:
        """Flags a leaf, the first time that its value is seen to require a gradient."""
        if not entry.requires_grad and tensor.requires_grad:
            entry.requires_grad = True
            if is_leaf(tensor):
                self.rename(entry, entry.name, _LEAF)

    def alias(self, tensor: Tensor, source: Tensor) -> None:
        """The tensor is no new value, only another handle on the source's."""
        if type(handle := source.__weakref__) is Handle:
            self._file(tensor, handle.memory, handle.entry, with_handle=True)
            return
        memory, geometry = self._locate(source)
        if entry := self._find(source, memory, geometry):
            self._file(tensor, memory, entry)

    def made(self, tensor: Tensor, step: int, source: Entry | None = None) -> Entry:
        """A new value for an output. `source` has the same elements if this is a view of it."""
        memory, geometry = self._locate(tensor, fresh=True)
        entry = Entry(geometry)
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
        elif not (memory.tensors or self.saw_complex):
            entry.kept, entry.checksum = self._vault.keep(tensor, geometry, memory), 0
        else:
            self._take_view(entry, tensor, memory, source)
        return self._add(tensor, memory, entry, step)

    def made_unread(self, tensor: Tensor, step: int, unfilled: bool) -> Entry:
        """An output that is not there yet: that of `empty`, or of a collective still running."""
        memory, geometry = self._locate(tensor, fresh=True)
        entry = Entry(geometry, flags=_UNINITIALISED if unfilled else 0)
        entry.kept = self._vault.describe(tensor)
        if memory is not None:
            memory.unfilled = unfilled
        return self._add(tensor, memory, entry, step)

    def before_write(self, tensor: Tensor) -> Memory | None:
        handle = tensor.__weakref__
        memory = handle.memory if type(handle) is Handle else self._locate(unwrapped(tensor))[0]
        if memory is not None and memory.blob != NONE:
            self._vault.give_back(memory.blob)
            memory.blob = NONE
        return memory

    def written(self, tensor: Tensor, step: int, old: Entry, filled: bool, ready: bool) -> Entry:
        """A new value for a tensor that was written to: wholly if `filled`."""
        memory, geometry = self._locate(tensor)
        entry = Entry(geometry, old.name, old.flags & ~_UNINITIALISED)
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
            return self._add(tensor, memory, entry, step)
        whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        self._note_write(memory, self._values.count, None if whole else geometry)
        if filled and whole:
            memory.unfilled = False
        if ready and (filled or not memory.unfilled or old.checksum is not None):
            self._measure(entry, tensor, memory)
        else:
            entry.kept = self._vault.describe(tensor)
            entry.flags |= _UNINITIALISED if memory.unfilled else 0
        return self._add(tensor, memory, entry, step)

    def share(self, tensor: Tensor) -> None:
        """From now on the tensor's memory can change without any operator."""
        memory = self.before_write(tensor)
        if memory is not None and not memory.shared:
            memory.shared = True
            for entry in memory.tensors.values():
                entry.valid = NEVER
                if entry.checksum is not None:
                    entry.checksum = checksum_of(tensor, entry.geometry)

    def written_unseen(self, tensor: Tensor) -> None:
        """Called before a write that is not recorded, and may yet be undone."""
        memory = getattr(tensor.untyped_storage(), _ATTRIBUTE, None) if is_plain(tensor) else None
        if memory is not None and memory.owner is self._owner:
            self.share(tensor)

    def version_bumped(self, tensor: Tensor) -> None:
        """PyTorch counts a change that writes no element, which is then no thread's doing."""
        if memory := self._locate(unwrapped(tensor))[0]:
            memory.version += 1

    def let_go(self) -> None:
        """Drops the weak references to tensors: each must be found by its storage again."""
        self._handles.clear()

    def doubt(self) -> None:
        """Rows or elements were dropped: each tensor's next use must check for its own."""
        self._doubted = self._clock = self._clock + 1
        self.let_go()

    def forget(self) -> None:
        """The script ran unwatched, so only names still hold."""
        self.doubt()
        self._forgotten = self._clock

    def _locate(self, tensor: Tensor, fresh: bool = False) -> tuple[Memory | None, Any]:
        try:
            if not (type(tensor) is Tensor or is_plain(tensor)):
                return None, None
            layout = self._layouts[tensor.shape, tensor.stride(), tensor.dtype]
            geometry = tensor.storage_offset(), layout
            storage = tensor.untyped_storage()
        except RuntimeError:
            return None, None
        memory = getattr(storage, _ATTRIBUTE, None)
        if memory is None or memory.owner is not self._owner:
            self._storages += 1
            memory = storage._gradwalk = Memory(self._owner, self._storages)  # pyright: ignore[reportAttributeAccessIssue]
            memory.shared = not storage.resizable() and tensor.is_cpu
            if layout.dtype.is_complex or (not fresh and tensor.is_neg()):
                self.saw_complex = True
        return memory, geometry

    def _find(self, tensor: Tensor, memory: Memory | None, geometry: Any) -> Entry | None:
        if memory is None:
            return self._opaque.get(impl_address(tensor))
        entry = memory.tensors.get(impl_address(tensor))
        if entry is None or entry.geometry != geometry:
            entry = None if _has_lazy_sign(tensor) else memory.by_geometry.get(geometry)
            if entry is not None:
                memory.tensors[impl_address(tensor)] = entry
        return entry

    def _file(
        self, tensor: Tensor, memory: Memory | None, entry: Entry, with_handle: bool = False
    ) -> Entry:
        if memory is None:
            if len(self._opaque) > _MOST_OPAQUE:
                self._opaque.clear()
            self._opaque[impl_address(tensor)] = entry
            return entry
        memory.tensors[impl_address(tensor)] = entry
        if with_handle:
            handle = tensor.__weakref__
            if type(handle) is not Handle:
                self._handles.add(handle := Handle(tensor, self._release))
            handle.entry, handle.memory = entry, memory
        return entry

    def _add(self, tensor: Tensor, memory: Memory | None, entry: Entry, step: int) -> Entry:
        entry.seen = self._clock
        if memory is None:
            self._storages += 1
            storage = self._storages
            self._file(tensor, memory, entry)
        else:
            storage = memory.id
            self._file(tensor, memory, entry, True)
            if memory.shared:
                if entry.checksum is not None:
                    entry.checksum = checksum_of(tensor, entry.geometry)
            elif entry.checksum is not None:
                entry.valid = self._clock
            # The elements of a conjugated view are not those that its geometry shows.
            if not (self.saw_complex and _has_lazy_sign(tensor)):
                memory.by_geometry.setdefault(entry.geometry, entry)
        values = self._values
        entry.value = value = values.count
        values.count = value + 1
        values.hot += (step, entry.kept[0], entry.name, storage, entry.flags)
        return entry

    def _take_view(
        self, entry: Entry, tensor: Tensor, memory: Memory, source: Entry | None
    ) -> None:
        if len(memory.by_geometry) > _MOST_GEOMETRIES:
            memory.by_geometry.clear()
        if (
            source is not None
            and memory.written <= source.valid >= self._doubted
            and source.kept[2] != NONE
            and entry.geometry not in memory.by_geometry
        ):
            entry.kept, entry.checksum = self._vault.reshape(source.kept, entry.geometry[1]), 0
        elif memory.unfilled:
            entry.kept, entry.flags = self._vault.describe(tensor), _UNINITIALISED
        else:
            self._measure(entry, tensor, memory)

    def _measure(self, entry: Entry, tensor: Tensor, memory: Memory) -> None:
        twin = memory.by_geometry.get(entry.geometry)
        if self.saw_complex and _has_lazy_sign(tensor):
            entry.kept = self._vault.keep_copy(tensor)
        elif twin is not None and memory.written <= twin.valid >= self._doubted:
            entry.kept = twin.kept
        else:
            entry.kept = self._vault.keep(tensor, entry.geometry, memory)
            if twin is not None and twin is not entry and twin.valid != NEVER:
                del memory.by_geometry[entry.geometry]
        entry.checksum = 0

    def _keep_opaque(self, tensor: Tensor) -> Kept:
        sparse = is_plain(tensor) and tensor.layout != torch.strided
        return self._vault.keep_copy(tensor) if sparse else self._vault.describe(tensor)

    def _note_write(self, memory: Memory, value: int, place: Geometry | None) -> None:
        self._clock += 1
        memory.note_write(self._clock, value, place)

    def _look_for_a_threads_write(self, tensor: Tensor, memory: Memory) -> None:
        if impl_address(tensor) in memory.tensors and version_of(tensor) > memory.version:
            self.before_write(tensor)
            self._note_write(memory, NONE, None)
            memory.version = version_of(tensor)

    def _look_again(
        self, tensor: Tensor, memory: Memory | None, old: Entry, computing: bool
    ) -> Entry:
        geometry = old.geometry
        known = (
            old.value != NONE
            and old.seen >= self._forgotten
            and (old.seen >= self._doubted or old.value in self._values)
        )
        if memory is None:
            return old if known else self._arrived(tensor, memory, old, [], computing)
        causes = memory.writes_to(geometry, max(old.seen, self._forgotten))
        if not known or causes:
            return self._arrived(tensor, memory, old, [old.value] * known + causes, computing)
        measured = old.checksum is not None
        if measured and memory.shared and old.checksum != checksum_of(tensor, geometry):
            self._note_write(memory, NONE, geometry)
            return self._arrived(tensor, memory, old, [old.value], computing)
        if measured and old.seen < self._doubted and self._vault.has_lost(old.kept):
            measured, old.checksum = False, None
        if computing and not measured:
            self._measure_late(old, tensor, memory)
        old.seen = self._clock
        old.valid = NEVER if memory.shared or old.checksum is None else self._clock
        return old

    def _measure_late(self, entry: Entry, tensor: Tensor, memory: Memory) -> None:
        self._measure(entry, tensor, memory)
        if memory.shared:
            entry.checksum = checksum_of(tensor, entry.geometry)
        self._values.set(entry.value, "content", entry.kept[0])
        if memory.writes and entry.flags & _UNINITIALISED:
            entry.flags &= ~_UNINITIALISED
            self._values.set(entry.value, "flags", entry.flags)

    def _arrived(
        self, tensor: Tensor, memory: Memory | None, old: Entry, causes: list[int], computing: bool
    ) -> Entry:
        """A value that no operator returned: from outside, or changed through another view."""
        entry = Entry(old.geometry, old.name, old.flags & ~_UNINITIALISED)
        if memory is not None:
            memory.version = max(memory.version, version_of(tensor))
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
        elif computing or not (memory.unfilled or (causes and tensor.nbytes > _CHEAP_TO_REFRESH)):
            self._measure(entry, tensor, memory)
        else:
            # Measuring a whole buffer each time that a row of it is taken would be quadratic.
            entry.kept = self._vault.describe(tensor)
            entry.flags |= _UNINITIALISED if memory.unfilled else 0
        self._add(tensor, memory, entry, self._journal.steps.count if causes else NONE)
        if causes:
            inputs = [value for value in causes if value != NONE]
            self._scopes.add_event(Event.REFRESH, inputs, [entry.value])
        for frame in self._scopes.current.lineage():
            if frame.inflow is not None and frame.forward is None:
                frame.inflow.arrivals.add(entry.value)
        return entry


def _has_lazy_sign(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()
