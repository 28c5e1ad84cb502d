"""Knows which value each live tensor holds.

Version counters miss writes through `.data`, so writes are tracked here.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from ...store import NONE, Event, OperandFlag, ValueFlag
from ...torch_private import is_leaf, is_plain, unobserved, unwrapped, version_of
from ..journal.journal import Journal
from ..journal.scopes import Scopes
from ..vault.vault import Vault
from .ledger import ATTRIBUTE, has_lazy_sign
from .outputs import Outputs
from .storages import NEVER, Entry, Handle, Memory, Temporary, checksum_of, new_entry
from .unused import UNUSED_FLAGS, Origin, Unused
from .uses import Keywords, Use, Uses

_LEAF = ValueFlag.LEAF.value
_REQUIRES_GRAD = OperandFlag.REQUIRES_GRAD.value
_UNINITIALISED = ValueFlag.UNINITIALISED.value
_UNREAD = ValueFlag.UNREAD.value
_CHEAP_TO_REFRESH = 1 << 12


class Tracker(Outputs):
    def __init__(self, journal: Journal, vault: Vault, scopes: Scopes) -> None:
        super().__init__(journal, vault)
        self._steps, self._scopes = journal.steps, scopes
        self.saw_threads = False
        self.copies_unwritten = False
        """Whether the step whose inputs were just read may copy memory that nothing has filled."""
        self.trusted: type[Handle] | None = Handle
        """The type of weak reference whose entry is right unless a step has written over it."""

    def expect_threads(self) -> None:
        """From now on a tensor may be written to with no step."""
        self.saw_threads, self.trusted = True, None

    def read(self, tensor: Tensor, use: Use = Use.COMPUTES) -> Entry:
        """The tensor's present value. It is measured if the use gives a reason."""
        handle = tensor.__weakref__  # pyright: ignore
        if type(handle) is self.trusted or (
            type(handle) is Handle and version_of(tensor) <= handle.memory.version
        ):
            entry = handle.entry
            if handle.memory.written <= entry.valid:
                return entry
            return self._look_again(tensor, handle.memory, entry, use)
        tensor = unwrapped(tensor)
        memory, geometry = self._locate(tensor)
        found = self._find(tensor, memory, geometry)
        entry = found or new_entry(geometry)
        if self.saw_threads and memory is not None and found:
            self._look_for_a_threads_write(tensor, memory)
        if memory is None or not memory.written <= entry.valid >= self._doubted:
            entry = self._look_again(tensor, memory, entry, use)
        return self._file(tensor, memory, entry)

    def read_inputs(
        self, tensors: Sequence[Tensor], uses: Uses, args: Any, kwargs: Keywords, rows: list[int]
    ) -> tuple[tuple[int, ...], int]:
        """Adds the next step's rows of `Operands`. Gives the values that require a gradient, and a
        number that tells which they are."""
        step, which, by_tensor = self._steps.count, 0, None
        needing: tuple[int, ...] = ()
        for tensor in tensors:
            handle: Any = tensor.__weakref__  # pyright: ignore
            if (kind := type(handle)) is Temporary and not tensor.requires_grad:
                rows += (step, handle.value, 0)
                continue
            # What `read` would answer, without the call.
            if kind is not self.trusted or handle.memory.written > (entry := handle.entry).valid:
                if (use := uses.of_all) is None:
                    by_tensor = by_tensor or uses.of_call(args, kwargs)
                    use = by_tensor[id(tensor)]
                entry = self.read(tensor, use)
                if step != self._steps.count:  # Reading has added a step of its own.
                    step = self._steps.count
                    rows[::3] = [step] * (len(rows) // 3)
            if tensor.requires_grad:
                if not entry.requires_grad:
                    self.note_requires_grad(entry, tensor)
                needing += (entry.value,)
                which |= 1 << len(rows) // 3
                rows += (step, entry.value, _REQUIRES_GRAD)
            else:
                rows += (step, entry.value, 0)
        return needing, which

    def peek(self, tensor: Tensor) -> Entry | None:
        """The value that the tensor held when it was last seen."""
        if type(handle := tensor.__weakref__) is Handle:  # pyright: ignore
            return handle.entry
        tensor = unwrapped(tensor)
        entry = self._find(tensor, *self._locate(tensor))
        return entry if entry and entry.value != NONE and entry.seen >= self._forgotten else None

    def last_value(self, tensor: Tensor) -> int:
        if type(handle := tensor.__weakref__) is Handle:  # pyright: ignore
            return handle.entry.value
        entry = self.peek(tensor)
        return entry.value if entry else NONE

    def note_requires_grad(self, entry: Entry, tensor: Tensor) -> None:
        """Flags a leaf, the first time that its value is seen to require a gradient."""
        if not entry.requires_grad and tensor.requires_grad:
            entry.requires_grad = True
            if is_leaf(tensor):
                self.rename(entry, entry.name, _LEAF)

    def alias(self, tensor: Tensor, source: Tensor) -> None:
        """The tensor is no new value, only another handle on the source's."""
        if type(handle := source.__weakref__) is Handle:  # pyright: ignore
            self._file(tensor, handle.memory, handle.entry)
            return
        memory, geometry = self._locate(source)
        if entry := self._find(source, memory, geometry):
            self._file_without_handle(tensor, memory, entry)

    def share(self, tensor: Tensor, promised: int = NONE) -> None:
        """From now on the tensor's memory can change without any operator."""
        memory = self.before_write(tensor)
        if memory is not None:
            memory.promised = promised
            if (
                promised != NONE
                and memory.unused
                and tensor.nbytes == len(tensor.untyped_storage())
            ):
                memory.unused = Unused(Origin.OUTSIDE)  # A collective fills all that it is given.
        if memory is not None and not memory.shared:
            memory.shared = True
            self.let_go()
            for entry in (*memory.tensors.values(), *memory.by_geometry.values()):
                entry.valid = NEVER
                awaited = promised != NONE and not entry.measured
                entry.checksum = None if awaited else checksum_of(tensor, entry.geometry)

    def written_unseen(self, tensor: Tensor) -> None:
        """Called before a write that is not recorded, and may yet be undone."""
        self.let_go(tensor)
        has_storage = is_plain(tensor) and tensor.layout == strided
        memory = getattr(tensor.untyped_storage(), ATTRIBUTE, None) if has_storage else None
        if memory is not None and memory.owner is self._owner:
            self.share(tensor)

    def version_bumped(self, tensor: Tensor) -> None:
        """PyTorch counts a change that writes no element, which is then no thread's doing."""
        if memory := self._locate(unwrapped(tensor))[0]:
            memory.version += 1

    def moved(self, tensor: Tensor) -> None:
        """It has other memory and the same version counter, which is then no thread's doing."""
        if memory := self._locate(tensor)[0]:
            memory.version = max(memory.version, version_of(tensor))

    def _look_for_a_threads_write(self, tensor: Tensor, memory: Memory) -> None:
        if version_of(tensor) > memory.version:
            self.before_write(tensor)
            self._note_write(memory, NONE, None)
            memory.changed_unseen()
            memory.version = version_of(tensor)

    def _look_again(self, tensor: Tensor, memory: Memory | None, old: Entry, use: Use) -> Entry:
        geometry = old.geometry
        known = (
            old.value != NONE
            and old.seen >= self._forgotten
            and (old.seen >= self._doubted or old.value in self._values)
        )
        if memory is None:
            return old if known else self._arrived(tensor, memory, old, [], use)
        causes = memory.writes_to(geometry, max(old.seen, self._forgotten))
        if not known or causes:
            return self._arrived(tensor, memory, old, [old.value] * known + causes, use)
        if old.checksum is not None and old.checksum != checksum_of(tensor, geometry):
            self._note_write(memory, memory.promised, geometry)
            memory.changed_unseen()
            # What NumPy wrote over memory from `empty` does not come from `empty`.
            causes = [] if old.flags & _UNINITIALISED else [old.value, memory.promised]
            return self._arrived(tensor, memory, old, causes, use)
        if old.measured and old.seen < self._doubted and self._vault.has_lost(old.kept):
            old.measured, old.source = False, None
        if not old.measured and self._takes_elements(tensor, memory, old, use):
            self._measure_late(old, tensor, memory)
        old.seen = self._clock
        old.valid = self._clock if old.measured and not memory.shared else NEVER
        return old

    def _takes_elements(self, tensor: Tensor, memory: Memory, entry: Entry, use: Use) -> bool:
        """Whether a use of an unmeasured tensor is a reason to measure it."""
        if (unused := memory.unused) is None:
            return use is not Use.NOTHING
        # What is being differentiated is no bystander, even if a step takes only a part of it.
        is_read = unused.origin is Origin.OUTSIDE and (use > Use.PICKS or tensor.requires_grad)
        if is_read or (use is Use.COMPUTES and unused.origin is not Origin.SCRATCH):
            memory.note_use(tensor, entry.geometry)
            return True
        if use is not Use.NOTHING and not memory.has_unused(tensor, entry.geometry):
            return True
        unused.last_passed = entry
        self.copies_unwritten |= unused.origin is Origin.EMPTY and use in (Use.PICKS, Use.COPIES)
        return False

    def _measure_late(self, entry: Entry, tensor: Tensor, memory: Memory) -> None:
        """Also measures what it is a view of, once steps have used all of that."""
        while True:
            source = entry.source
            self._measure(entry, tensor, memory)
            self._values.set(entry.value, "content", entry.kept[0])
            if entry.flags & UNUSED_FLAGS:
                entry.flags &= ~(UNUSED_FLAGS if memory.writes else _UNREAD)
                self._values.set(entry.value, "flags", entry.flags)
            if source is None or not self._is_used_and_unchanged(source, tensor, memory):
                return
            entry, (offset, layout) = source, source.geometry
            with unobserved():
                tensor = tensor.as_strided(layout.shape, layout.strides, offset)

    def _is_used_and_unchanged(self, source: Entry, view: Tensor, memory: Memory) -> bool:
        return not (
            source.measured
            or source.seen < self._forgotten
            or source.geometry[1].dtype != view.dtype
            or has_lazy_sign(view)
            or memory.has_unused(view, source.geometry)
            or memory.writes_to(source.geometry, source.seen)
            or (memory.shared and source.checksum != checksum_of(view, source.geometry))
        )

    def _arrived(
        self, tensor: Tensor, memory: Memory | None, old: Entry, causes: list[int], use: Use
    ) -> Entry:
        """A value that no operator returned: from outside, or changed through another view."""
        entry = new_entry(old.geometry, old.name, old.flags & ~UNUSED_FLAGS)
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
        else:
            memory.version = max(memory.version, version_of(tensor))
            # Measuring a whole buffer each time that a row of it is taken would be quadratic.
            is_dear = bool(causes) and tensor.nbytes > _CHEAP_TO_REFRESH
            if self._takes_elements(tensor, memory, entry, use) or not (
                memory.has_unused(tensor, entry.geometry) or is_dear
            ):
                self._measure(entry, tensor, memory)
            else:
                self._leave_unmeasured(entry, tensor, memory)
        self._add(tensor, memory, entry, self._steps.count if causes else NONE)
        if causes:
            inputs = [value for value in causes if value != NONE]
            self._scopes.add_event(Event.REFRESH, inputs, [entry.value])
        for frame in self._scopes.current.lineage():
            if frame.inflow is not None and frame.forward is None:
                frame.inflow.arrivals.add(entry.value)
        return entry
