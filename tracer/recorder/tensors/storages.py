"""What is known of one storage, and of each tensor that lies in it.

A step makes several of these objects, and a function does that in half the time of an `__init__`.
"""

import weakref
from typing import Any

from torch import Tensor

from ...store import NONE
from ...torch_private import version_of
from ..vault.layouts import Geometry, fingerprint, memory_of, overlap
from ..vault.vault import Kept
from .unused import Origin, Unused

NEVER = -1
_NOTHING: Kept = (NONE, NONE, NONE, NONE)
_FEW_VIEWS = 8
_MOST_WRITES = 1 << 12
_COMPARED_EXACTLY = 1 << 22


class Entry:
    """The value that a tensor held when it was last seen."""

    __slots__ = (
        "aliases", "checksum", "flags", "geometry", "kept", "measured", "name", "requires_grad",
        "seen", "source", "valid", "value",
    )  # fmt: skip

    geometry: Any
    value: int
    name: int
    aliases: tuple[tuple[int, int], ...]
    """The text and the `Binding` of each further name."""
    flags: int
    requires_grad: bool
    kept: Kept
    measured: bool
    source: "Entry | None"
    """Only until it is measured: the value of which it is a view, if that is unmeasured too."""
    checksum: int | None
    """Only shared memory has one, and not while a collective may still be filling it."""
    seen: int
    """The clock when it was last right."""
    valid: int
    """The same, or `NEVER` if each use must look again."""


def new_entry(geometry: Any, name: int = NONE, flags: int = 0) -> Entry:
    entry = Entry()
    entry.geometry, entry.name, entry.flags = geometry, name, flags
    entry.value, entry.aliases, entry.requires_grad = NONE, (), False
    entry.kept, entry.measured, entry.source, entry.checksum = _NOTHING, False, None, None
    entry.seen = entry.valid = NEVER
    return entry


class Memory:
    """One storage."""

    __slots__ = (
        "blob", "by_geometry", "id", "owner", "promised", "shared", "tensors", "unused",
        "version", "writes", "written",
    )  # fmt: skip

    owner: object
    id: int
    tensors: dict[int, Entry]
    """By address, for those that have no handle."""
    by_geometry: dict[Geometry, Entry]
    """The first tensor with each geometry since the last write to it."""
    written: int
    writes: tuple[()] | list[tuple[int, int, Geometry | None]]
    """The clock, the value and the place of recent writes. One with no place hits all."""
    version: int
    """The highest version counter that the recorded writes explain."""
    blob: int
    shared: bool
    """Whether it can change unseen, through NumPy, another process or a collective."""
    promised: int
    """Only if it is shared: the result of the last collective, which may arrive at any time."""
    unused: Unused | None
    """None once steps have written or computed with all of it."""

    def has_unused(self, tensor: Tensor, geometry: Geometry) -> bool:
        """Whether this view of the tensor's storage may have an element that no step has used."""
        if self.unused is None:
            return False
        if self.unused.lies_in(geometry):
            return True
        if is_whole(tensor, geometry):
            self.unused = None
        return False

    def note_use(self, tensor: Tensor, geometry: Geometry) -> None:
        if self.unused is None or is_whole(tensor, geometry):
            self.unused = None
        else:
            self.unused.use(geometry, tensor.untyped_storage().nbytes())

    def changed_unseen(self) -> None:
        """What steps have used says nothing of the elements that are there now."""
        self.unused = Unused(self.unused.origin if self.unused else Origin.OUTSIDE)

    def note_write(self, clock: int, value: int, place: Geometry | None, doubted: int) -> None:
        """A few views that it misses stay valid, if they were seen since `doubted`."""
        since = max(self.written, doubted)
        known, self.by_geometry = self.by_geometry, {}
        if place is not None and len(known) <= _FEW_VIEWS:
            for geometry in known:
                if (entry := known[geometry]).valid >= since and not overlap(place, geometry):
                    self.by_geometry[geometry] = entry
                    entry.seen = entry.valid = clock
        self.written = clock
        self.version += 1
        if place is None or not self.writes:
            self.writes = [(clock, value, place)]
            return
        self.writes.append((clock, value, place))
        if len(self.writes) > _MOST_WRITES:
            older = _MOST_WRITES // 2
            self.writes[:older] = [(self.writes[older - 1][0], NONE, None)]

    def writes_to(self, geometry: Geometry, since: int) -> list[int]:
        """The values written over a view after the clock stood at `since`, oldest first."""
        values = []
        for clock, value, place in reversed(self.writes):
            if clock <= since:
                break
            if place is None or overlap(place, geometry):
                values.append(value)
        return values[::-1]


def new_memory(owner: object, id_: int, tensor: Tensor) -> Memory:
    memory = Memory()
    memory.owner, memory.id = owner, id_
    memory.tensors, memory.by_geometry = {}, {}
    memory.written = 0
    memory.version = version_of(tensor)  # The writes inside a kernel may have counted.
    memory.writes, memory.blob = (), NONE
    memory.shared, memory.unused = False, None
    return memory


class Handle(weakref.ref[Tensor]):
    """A short cut from a tensor to what is known of it, which spares a look at its storage and
    geometry. It is found as `tensor.__weakref__`, where no copy or pickle of the tensor sees it."""

    __slots__ = ("entry", "memory")
    entry: Entry
    memory: Memory
    __hash__, __eq__ = object.__hash__, object.__eq__  # pyright: ignore


class Temporary(weakref.ref[Tensor]):
    """A gradient that autograd has made, and that nothing has written to or looked for by its
    storage. Most die so, and never need an `Entry` or a `Memory`."""

    __slots__ = ("geometry", "kept", "storage", "value")
    value: int
    geometry: Geometry
    kept: Kept
    storage: int
    __hash__, __eq__ = object.__hash__, object.__eq__  # pyright: ignore


class DroppedHandle(Handle):
    """One that a traceback may keep alive. Its other type keeps it from being trusted."""

    __slots__ = ()


class DroppedTemporary(Temporary):
    """Likewise; a carry's shares keep these."""

    __slots__ = ()


def is_whole(tensor: Tensor, geometry: Geometry) -> bool:
    """Whether a view of the tensor's storage is all of that storage."""
    layout = geometry[1]
    return layout.dense and layout.size * layout.dtype.itemsize == tensor.untyped_storage().nbytes()


def checksum_of(tensor: Tensor, geometry: Geometry) -> int:
    """Of the bytes that a view of the tensor's storage spans."""
    if not tensor.is_cpu:
        return 0
    offset, layout = geometry
    size = layout.dtype.itemsize
    data = memory_of(tensor.untyped_storage())[offset * size :]
    return fingerprint(data[: layout.reach * size], _COMPARED_EXACTLY)
