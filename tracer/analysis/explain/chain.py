"""Follows one element of a value back through the steps that made it."""

import cmath
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import query
from ...query import Fault
from ...store import NONE, Event, StepFlag, Store, ValueFlag
from ...store.elements import mapped, unrepeated
from ..finding import ChainLink, Element
from . import families
from .arithmetic import Numbers, products, spell, write_out
from .call import Producer
from .plausible import must_be_finite
from .rearranging import element_at
from .sources import Reading, Source, reading_of

_LOOKAHEAD = 32
_ATTENTION_MASKS = ("attn_mask", "attn_bias")
_NOT_LOOKED_AT = ValueFlag.UNINITIALISED | ValueFlag.UNREAD


def why(
    recording: Store,
    value: int,
    element: Element | None = None,
    on_step: Callable[[int], None] | None = None,
) -> list[ChainLink]:
    """The chain from `value` (first) back to its cause (last).

    A NaN or inf is followed to its birth, and a finite element through the operands that weigh
    most, as far as a leaf or a constant. `element` defaults to the first NaN, the first inf, or
    else the largest. `on_step` is told of each step that the chain reaches.
    """
    if not 0 <= value < (total := len(query.arrays_of(recording).values)):
        raise IndexError(f"there is no value {value}: the recording has {total}")
    if element is not None:
        shape = recording.type(value).shape
        pairs = list(zip(element, shape, strict=False))
        if len(element) != len(shape) or any(not -size <= i < size for i, size in pairs):
            raise IndexError(f"a value of shape {list(shape)} has no element {list(element)}")
        element = tuple(int(index % size) for index, size in pairs)
    hops = []
    for hop in follow(recording, Lead(int(value), element)):
        hops.append(hop)
        if on_step and hop.step != NONE:
            on_step(hop.step)
    return links(hops)


class Lead(NamedTuple):
    """An element to explain. Without `element`, the value's most notable one is taken."""

    value: int
    element: Element | None = None
    guessed: bool = False
    """The step that read it does not say which element mattered."""


class Hop:
    """One element, with the step that made it and the operand elements that the step read."""

    def __init__(
        self, recording: Store, lead: Lead, wants_inf: bool = False, reader: "Hop | None" = None
    ) -> None:
        """`reader` is the hop that led here, and has loaded this value's elements already."""
        self.recording, self.values = recording, query.arrays_of(recording).values
        self.value, self.element, self.guessed = lead
        self.step = recording.producer(self.value)
        self.op = recording.op(self.step) if self.step != NONE else ""
        self.family = query.family(self.op)
        self.number: Any = None
        array = reader._arrays[self.value] if reader else recording.elements(self.value)
        if array is not None and array.size:
            if self.element is None:
                self.element = _most_notable(unrepeated(array)[0], wants_inf)
            self.number = array[self.element]
            self.is_nan, self.is_inf = cmath.isnan(self.number), cmath.isinf(self.number)
        else:
            has_nan, has_inf = self.values.nan.item(self.value), self.values.inf.item(self.value)
            self.is_inf = has_inf and (wants_inf or not has_nan)
            self.is_nan = has_nan and not self.is_inf

    @property
    def fault(self) -> Fault:
        return Fault.NAN if self.is_nan else Fault.INF if self.is_inf else Fault.NONE

    @property
    def word(self) -> str:
        """The element as text; without the elements, what the statistics tell of it."""
        return str(self.fault) if self.number is None else spell(self.number)

    def has(self, flag: StepFlag) -> bool:
        return self.step != NONE and self.recording.has(self.step, flag)

    @cached_property
    def call(self) -> Producer:
        return Producer(self.recording, self.value)

    @cached_property
    def reading(self) -> Reading:
        return Reading("moved", []) if self.step == NONE else reading_of(self.call, self.element)

    @cached_property
    def parts(self) -> list[NDArray[Any] | None]:
        """The elements of each source, or None where they were dropped."""
        sources = self.reading.sources
        arrays = self._arrays = {v: self.recording.elements(v) for v in {s.value for s in sources}}
        return [
            None if (a := arrays[s.value]) is None else mapped(np.array, a[s.region])
            for s in sources
        ]

    @property
    def numbers(self) -> Numbers | None:
        kept = [part for part in self.parts if part is not None]
        return kept if len(kept) == len(self.parts) else None

    @cached_property
    def arithmetic(self) -> str:
        if self.reading.kind in ("moved", "unknown") or (numbers := self.numbers) is None:
            return ""
        return write_out(self.call, self.reading, numbers)

    @property
    def is_unexplained(self) -> bool:
        """Whether it is NaN or inf although the recorded operands give a finite number."""
        is_made = self.step != NONE and self.fault != Fault.NONE
        return is_made and must_be_finite(self.call, self.reading, self.numbers)

    def shed(self) -> None:
        """Frees all but what a link shows, since a chain may have a million hops."""
        _ = self.arithmetic
        for name in ("call", "reading", "_arrays", "parts"):
            vars(self).pop(name, None)

    def operand(self, name: str) -> Any:
        """The number that a pointwise step read as this argument, or None."""
        for source, part in zip(self.reading.sources, self.parts, strict=True):
            if source.name == name:
                return part[()] if part is not None and part.ndim == 0 else None
        given = self.call.get(name, self.call.get("scalar", self.call.get("scalars")))
        return given if isinstance(given, int | float) else None

    def leads_to(self, test: Any) -> list[Lead]:
        """An element of each source for which `test` holds, the oldest value first."""
        found = []
        for source, part in zip(self.reading.sources, self.parts, strict=True):
            part = None if part is None else unrepeated(part, keep=2)[0]
            if part is not None and np.count_nonzero(marks := test(part)):
                guessed = self.reading.kind == "unknown" and marks.sum() > 1
                at = int(marks.argmax()) if part.ndim else 0
                found.append(Lead(source.value, source.element(at, part), guessed))
        return sorted(found, key=itemgetter(0))

    def leads_by(self, marked: NDArray[Any]) -> list[Lead]:
        """The sources whose elements were dropped, and that are marked in a mask of all values."""
        pairs = zip(self.reading.sources, self.parts, strict=True)
        return [Lead(s.value, _single(s)) for s, part in pairs if part is None and marked[s.value]]


def follow(recording: Store, lead: Lead, wants_inf: bool = False) -> Iterator[Hop]:
    hop = Hop(recording, lead, wants_inf)
    nonfinite = hop.is_nan or hop.is_inf
    while True:
        yield hop
        if nonfinite:
            leads, wants_inf = nonfinite_leads(hop, wants_inf)
        else:
            leads = [] if recording.is_flagged(hop.value, ValueFlag.LEAF) else _heaviest(hop)
        # Each step reads only what earlier steps made, so the walk ends.
        if not leads or recording.producer(leads[0].value) >= hop.step:
            return
        reader, hop = hop, Hop(recording, leads[0], wants_inf, hop)
        if recording.is_flagged(hop.value, ValueFlag.UNREAD):
            # Its own elements were not kept, only those that the reader took from it.
            hop.is_nan, hop.is_inf = reader.is_nan, reader.is_inf
            hop.number = reader.number if reader.reading.kind == "moved" else None
        reader.shed()
        nonfinite = nonfinite or hop.is_nan or hop.is_inf


def nonfinite_leads(hop: Hop, wants_inf: bool = False) -> tuple[list[Lead], bool]:
    """The operand elements that can have made this one NaN or inf, and whether they are infs."""
    wants_nan = hop.is_nan or not (hop.is_inf or wants_inf)
    if wants_nan and (leads := hop.leads_to(np.isnan) + hop.leads_by(hop.values.nan)):
        return leads, False
    if wants_nan and query.is_collective(hop.op):
        return _unmeasured(hop), False
    # -inf comes last unless it is what we follow: most often it is a mask, and no cause.
    signs = (-np.inf, np.inf) if hop.number == -np.inf else (np.inf, -np.inf)
    masks = {source.value for source in hop.reading.sources if source.name in _ATTENTION_MASKS}
    for sign in signs:
        leads = hop.leads_to(lambda part, sign=sign: (part.real == sign) | (part.imag == sign))
        if leads := [lead for lead in leads if lead.value not in masks]:
            return leads, True
    if leads := [lead for lead in hop.leads_by(hop.values.inf) if lead.value not in masks]:
        return leads, True
    return _unmeasured(hop), hop.is_inf or wants_inf


def _unmeasured(hop: Hop) -> list[Lead]:
    """The operands with no statistics that may hold the cause, such as a half-filled buffer."""
    recording, sources = hop.recording, zip(hop.reading.sources, hop.parts, strict=True)
    unknown = [s for s, part in sources if part is None and not hop.values.measured[s.value]]
    if query.is_collective(hop.op):
        # A collective fills its buffers unread, so they count only if another one filled them.
        unknown = [s for s in unknown if query.is_collective(_maker(recording, s.value))]
    return [Lead(s.value, _single(s)) for s in unknown if _may_hold_the_cause(recording, s.value)]


def _may_hold_the_cause(recording: Store, value: int) -> bool:
    pending, values = [value], query.arrays_of(recording).values
    for value in islice(pending, _LOOKAHEAD):
        if values.nonfinite[value] or recording.is_flagged(value, _NOT_LOOKED_AT):
            return True
        if not values.measured[value] and (op := _maker(recording, value)):
            if op == Event.REFRESH or query.is_collective(op):
                return True
            pending += query.inputs_of(recording, value)
    return False


def _maker(recording: Store, value: int) -> str:
    return recording.op(step) if (step := recording.producer(value)) != NONE else ""


def _single(source: Source) -> Element | None:
    indices = tuple(index for index in source.region if not isinstance(index, slice))
    return indices if len(indices) == len(source.region) else None


def _heaviest(hop: Hop) -> list[Lead]:
    """The operand element that weighs most in a finite one."""
    sources, numbers, kind = hop.reading.sources, hop.numbers, hop.reading.kind
    picks = kind == "unknown" or (bool(sources) and hop.family in _PICKS)
    if picks and hop.number is not None and (same := hop.leads_to(lambda part: part == hop.number)):
        return same
    if buffers := _unmeasured(hop):
        return buffers
    if numbers is None or hop.number is None:
        norms = np.nan_to_num([query.norm(hop.recording, s.value) or 0 for s in sources])
        return [Lead(s.value, _single(s)) for s in sources[norms.argmax() :]] if sources else []
    options = [
        (s, unrepeated(part)[0]) for s, part in zip(sources, numbers, strict=True) if part.size
    ]
    options = [(s, part) for s, part in options if part.dtype.kind in "fc"] or options
    if not options:
        return []
    if kind == "product" and numbers[0].size:
        terms = np.abs(products(numbers))
        if len(numbers) == 2 or terms.max() >= abs(numbers[2]):
            k = int(terms.argmax())
            side = _decisive_factor([numbers[0][k], numbers[1][k]], terms[k])
            return [Lead(sources[side].value, sources[side].element(k, numbers[side]))]
        options = options[2:]
    if kind == "pointwise" and hop.family not in _SUMS:
        factors: list[Any] = [part[()] for _, part in options]
        if hop.family == "div" and len(factors) == 2 and factors[1] != 0:
            factors[1] = 1 / complex(factors[1])
        source, part = options[_decisive_factor(factors, hop.number)]
        return [Lead(source.value, source.element(0, part))]
    sizes = [_sizes(part) for _, part in options]
    best = int(np.argmax([size.max() for size in sizes]))
    source, part = options[best]
    return [Lead(source.value, source.element(int(sizes[best].argmax()), part), kind == "unknown")]


_PICKS = {"max", "min", "amax", "amin", "median", "maximum", "minimum"}
_SUMS = {"add", "sub", "rsub", "lerp", "logaddexp", "hypot", *_PICKS}


def _sizes(part: NDArray[Any]) -> NDArray[Any]:
    """Magnitudes, in which a NaN or inf counts for nothing, since the result is finite."""
    return np.where(np.isfinite(part), np.abs(part), 0)


def _decisive_factor(factors: list[Any], result: Any) -> int:
    """The largest factor of a large product, and the smallest of a small one."""
    sizes = [abs(complex(factor)) for factor in factors]
    return sizes.index(max(sizes) if abs(complex(result)) >= 1 else min(sizes))


def _most_notable(array: NDArray[Any], wants_inf: bool) -> Element:
    tests = (np.isinf, np.isnan) if wants_inf else (np.isnan, np.isinf)
    marks = next((marks for test in tests if (marks := test(array)).any()), None)
    return element_at(int((np.abs(array) if marks is None else marks).argmax()), array.shape)


def links(hops: list[Hop]) -> list[ChainLink]:
    return [
        ChainLink(h.step, h.value, h.element, h.word, h.arithmetic, _remark(h, cause), h.fault)
        for h, cause in zip(hops, [*hops[1:], None], strict=True)
    ]


def _remark(hop: Hop, cause: Hop | None) -> str:
    if hop.step == NONE:
        return "made outside the recording"
    if hop.family in families.UNINITIALISED:
        return "memory that no operator wrote"
    if cause is None and hop.family == families.LOADS:
        return "loaded here"
    if cause is None and hop.is_unexplained:
        return "memory was written unseen"
    if hop.op == Event.ZEROS:
        return query.why_zero(hop.recording, hop.step)
    if query.is_collective(hop.op):
        return "exchanged with other processes"
    if hop.is_nan and (cause is None or cause.is_inf):
        return "NaN born here"
    if hop.is_inf and cause is None:
        return f"{hop.word} born here"
    if hop.number is None and hop.recording.type(hop.value).size:
        return "elements not kept"
    return "one of several that may have mattered" if hop.guessed else ""
