"""Makes values of what operators return and write.

`viewed` and `written` take any tensor. The others are short ways for the commonest cases, and fall
back on those two.
"""

from torch import Tensor, UntypedStorage

from ...store import NONE
from ...torch_private import unwrapped
from ..vault.layouts import ADDRESS_SPACE, Geometry, Layout
from .ledger import ATTRIBUTE, Ledger
from .storages import Entry, Handle, Memory, Temporary, is_whole, new_entry, new_memory
from .unused import UNUSED_FLAGS, Origin, Unused

_MOST_GEOMETRIES = 1 << 10


class Outputs(Ledger):
    def made_by_engine(self, tensor: Tensor, step: int) -> int:
        """`made` for a gradient that is sure to have a storage of its own."""
        try:
            layout = self._layout_of(tensor.shape, tensor.stride(), tensor.dtype)
            # With the storage's Python object in place, autograd adds to a gradient out of place.
            storage = tensor.untyped_storage()
            address = storage.data_ptr() if layout.ordinary and tensor.is_cpu else 0
        except RuntimeError:
            return self.viewed(tensor, step).value
        if not address or self.saw_complex:
            return self.viewed(tensor, step).value
        kept = self._vault.copy(layout, ADDRESS_SPACE[address : address + layout.span])
        self._storages += 1
        return self._add_temporary(tensor, self._storages, layout, kept, step)

    def made(self, tensor: Tensor, step: int) -> Entry:
        """A new value for an output. Most are small, and fill a new storage on the CPU."""
        if type(tensor) is not Tensor:
            return self.viewed(tensor, step)
        try:
            layout = self._layout_of(tensor.shape, tensor.stride(), tensor.dtype)
            storage = tensor.untyped_storage()
            address = storage.data_ptr() if layout.ordinary and tensor.is_cpu else 0
        except RuntimeError:
            return self.viewed(tensor, step)
        if not address or self.saw_complex or not _is_new(storage, layout):
            return self.viewed(tensor, step)
        self._storages += 1
        memory = storage._gradwalk = new_memory(self._owner, self._storages, tensor)  # pyright: ignore
        kept = self._vault.copy(layout, ADDRESS_SPACE[address : address + layout.span])
        return self._add_ordinary(tensor, memory, layout.at_start, kept, step)

    def viewed(self, tensor: Tensor, step: int) -> Entry:
        """A new value for any output, whether or not other tensors lie in its storage."""
        memory, geometry = self._locate(tensor, fresh=True)
        entry = new_entry(geometry)
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
        elif (unused := memory.unused) and (memory.shared or memory.has_unused(tensor, geometry)):
            self._leave_unmeasured(entry, tensor, memory)
            entry.source = unused.last_passed
        else:
            if len(memory.by_geometry) > _MOST_GEOMETRIES:
                memory.by_geometry.clear()
            self._measure(entry, tensor, memory)
        return self._add(tensor, memory, entry, step)

    def brought(self, tensor: Tensor, step: int) -> Entry:
        """For an output whose memory the step only took over, as `from_numpy` and `set_` do."""
        self._locate(tensor)
        return self.viewed(tensor, step)

    def cut(
        self, parts: list[Tensor], step: int, source: Tensor, places: dict[Layout, list[Geometry]]
    ) -> list[int]:
        """For parts of `source`, which was just read and whose copy they may share. `places`
        remembers where this call has found them in other sources."""
        handle = source.__weakref__  # pyright: ignore
        if type(handle) is not Handle or self.saw_complex:
            return [self.viewed(part, step).value for part in parts]
        old, memory, values = handle.entry, handle.memory, []
        offset, whole = old.geometry
        found = places.get(whole) or self._learn_places(places, old.geometry, parts)
        for at, (start, layout) in enumerate(found):
            geometry = (offset + start, layout)
            if (
                memory.written <= old.valid
                and geometry not in memory.by_geometry
                and (kept := self._vault.part_of(old.kept, whole, start, layout))
            ):
                values.append(self._add_ordinary(parts[at], memory, geometry, kept, step).value)
            else:
                values.append(self.viewed(parts[at], step).value)
        return values

    def reshaped(
        self, tensor: Tensor, step: int, source: Tensor, layouts: dict[Layout, Layout]
    ) -> int:
        """For a view that has all of the elements of `source`, which was just read. `layouts`
        remembers what this call has made of other sources."""
        handle = source.__weakref__  # pyright: ignore
        if type(handle) is Temporary:
            before = handle.geometry[1]
            layout = layouts.get(before) or self._learn_layout(layouts, before, tensor)
            kept = self._vault.reshape(handle.kept, layout)
            return self._add_temporary(tensor, handle.storage, layout, kept, step)
        if type(handle) is not Handle or self.saw_complex:
            return self.viewed(tensor, step).value
        old, memory = handle.entry, handle.memory
        if memory.written > old.valid or old.kept[2] == NONE:
            return self.viewed(tensor, step).value
        offset, before = old.geometry
        layout = layouts.get(before) or self._learn_layout(layouts, before, tensor)
        geometry = (offset, layout) if offset else layout.at_start
        twin = memory.by_geometry.get(geometry)
        if twin is None:
            kept = self._vault.reshape(old.kept, layout)
        elif memory.written <= twin.valid >= self._doubted:
            kept = twin.kept
        else:
            return self.viewed(tensor, step).value
        return self._add_ordinary(tensor, memory, geometry, kept, step).value

    def summed(self, entries: list[Entry | Temporary]) -> int:
        """A value that no tensor holds, or NONE where the vault cannot add these."""
        geometry = entries[0].geometry
        if geometry is None or any(
            e.geometry is None or e.geometry[1] is not geometry[1] for e in entries
        ):
            return NONE
        if (kept := self._vault.add_up([entry.kept for entry in entries], geometry[1])) is None:
            return NONE
        values, self._storages = self._values, self._storages + 1
        values.count += 1
        values.hot += (NONE, kept[0], NONE, self._storages, 0)
        return values.count - 1

    def made_unread(self, tensor: Tensor, step: int, origin: Origin | None) -> Entry:
        """An output that is not there yet. That of a collective still running has no `origin`."""
        memory, geometry = self._locate(tensor, fresh=True)
        entry = new_entry(geometry, flags=origin.value if origin else 0)
        entry.kept = self._vault.describe(tensor)
        if memory is not None and origin:
            memory.unused = Unused(origin)
        return self._add(tensor, memory, entry, step)

    def before_write(self, tensor: Tensor) -> Memory | None:
        handle = tensor.__weakref__  # pyright: ignore
        memory = handle.memory if type(handle) is Handle else self._locate(unwrapped(tensor))[0]
        if memory is not None and memory.blob != NONE:
            self._vault.give_back(memory.blob)
            memory.blob = NONE
        return memory

    def updated(self, tensor: Tensor, step: int) -> Entry:
        """`written` for a tensor that was just read and computed with, and lies where it did."""
        handle = tensor.__weakref__  # pyright: ignore
        if type(handle) is not Handle or self.saw_complex:
            return self.written(tensor, step, self.label(tensor), False, True)
        old, memory = handle.entry, handle.memory
        if memory.written > old.valid:
            return self.written(tensor, step, old, False, True)
        geometry = old.geometry
        self._note_write(memory, self._values.count, _place_of(tensor, geometry))
        kept = self._vault.keep(tensor, geometry, memory)
        entry = self._add_ordinary(tensor, memory, geometry, kept, step)
        if old.name != NONE or old.flags:
            self.rename(entry, old.name, old.flags & ~UNUSED_FLAGS)
        return entry

    def written(self, tensor: Tensor, step: int, old: Entry, filled: bool, ready: bool) -> Entry:
        """A new value for a tensor that was written to: wholly if `filled`."""
        memory, geometry = self._locate(tensor)
        entry = new_entry(geometry, old.name, old.flags & ~UNUSED_FLAGS)
        if memory is None:
            entry.kept = self._keep_opaque(tensor)
            return self._add(tensor, memory, entry, step)
        self._note_write(memory, self._values.count, _place_of(tensor, geometry))
        if filled:
            memory.note_use(tensor, geometry)
        if ready and (filled or old.measured or not memory.has_unused(tensor, geometry)):
            self._measure(entry, tensor, memory)
        else:
            self._leave_unmeasured(entry, tensor, memory)
        return self._add(tensor, memory, entry, step)

    def written_from_unwritten(self, tensor: Tensor, step: int, old: Entry) -> Entry:
        """`written`, with elements that nothing may have filled."""
        if memory := self._locate(tensor)[0]:
            memory.unused = Unused(Origin.EMPTY)
        return self.written(tensor, step, old, False, False)

    def _learn_places(
        self, places: dict[Layout, list[Geometry]], whole: Geometry, parts: list[Tensor]
    ) -> list[Geometry]:
        found = [
            (
                int(part.storage_offset()) - whole[0],
                self._layout_of(part.shape, part.stride(), part.dtype),
            )
            for part in parts
        ]
        if (len(places) + 1) * len(parts) <= _MOST_GEOMETRIES:
            places[whole[1]] = found
        return found

    def _learn_layout(self, layouts: dict[Layout, Layout], before: Layout, view: Tensor) -> Layout:
        if len(layouts) > _MOST_GEOMETRIES:
            layouts.clear()
        layout = layouts[before] = self._layout_of(view.shape, view.stride(), view.dtype)
        return layout


def _is_new(storage: UntypedStorage, layout: Layout) -> bool:
    """Whether it is PyTorch's own, was never seen, and holds nothing but one tensor."""
    fits = storage.nbytes() == layout.span
    return fits and not hasattr(storage, ATTRIBUTE) and storage.resizable()


def _place_of(tensor: Tensor, geometry: Geometry) -> Geometry | None:
    """None if the tensor is the whole of its storage."""
    return None if is_whole(tensor, geometry) else geometry
