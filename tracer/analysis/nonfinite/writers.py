"""Names who most likely wrote a NaN or inf into memory, where no step did."""

import re
from typing import NamedTuple

import numpy as np

from ... import query
from ...store import NONE, Column, Event, OperandFlag, Role, ScopeKind, Store, ValueFlag
from ..blame import blame, blame_scope
from ..explain import families
from ..explain.chain import Hop
from ..finding import Spot

_CHECK_THE_KERNEL = (
    "No operator put it there. If a native kernel fills this tensor through a pointer, check its "
    "arithmetic, and that it writes every element."
)


class Writer(NamedTuple):
    spot: Spot
    deed: str
    """What follows `NaN` in the message."""
    remedy: str


def likeliest_writer(birth: Hop) -> Writer:
    """Of those who were given the memory that this step read or filled."""
    recording, (steps, operands, values, _) = birth.recording, query.arrays_of(birth.recording)
    suspects = _suspects(birth)
    touching = steps.having(suspects[operands.value])[: birth.step + 1]
    if kernel := kernel_behind(birth):
        return kernel
    lent = touching & steps.of({Event.NUMPY, *families.FROM_PYTHON})[: birth.step + 1]
    for step in steps.first_on_each_line(np.flatnonzero(lent)[::-1]):
        if not callee_at(recording, step).lower().endswith(".tensor"):
            remedy = "The array shares this tensor's memory. Check what is written to it after "
            remedy += "this line, with np.isfinite."
            deed = "is in the data, most likely written through NumPy,"
            return Writer(blame(recording, step), deed, remedy)
    if kernel := _function_with(birth, suspects, (Role.ARGUMENT, Role.RESULT, Role.HANDED)):
        return kernel
    exchanged = np.flatnonzero(touching & steps.whose_op(query.is_collective)[: birth.step + 1])
    if len(exchanged):
        spot = blame(recording, int(exchanged[-1]))
        deed = f"most likely comes from another process through {spot.label}"
        return Writer(spot, deed, "Check the other ranks' recordings.")
    # Data is handed to other code more often than a weight is.
    weights = values.sharing_memory(values.has(ValueFlag.LEAF | ValueFlag.PARAMETER))
    blank = steps.having((suspects & ~weights)[operands.value]) & steps.of(families.BLANKS)
    read = sorted((source.value for source in birth.reading.sources), key=weights.item)
    blank, made = blank[: birth.step + 1], values.producer[read].tolist()
    step = next(s for s in [*np.flatnonzero(blank)[-1:].tolist(), *made, birth.step] if s != NONE)
    deed = "is written with no operator, as by native code, another thread or another process,"
    return Writer(blame(recording, step), deed, "Check who else has this tensor's memory.")


def kernel_behind(birth: Hop) -> Writer | None:
    """The custom Function that gave out a blank tensor, which none of its operators had filled."""
    steps, operands, values, _ = query.arrays_of(birth.recording)
    blank = steps.of(families.BLANKS)[values.producer] & (values.producer != NONE)
    written = operands.has(OperandFlag.WRITTEN) & ~steps.of(families.BLANKS)[operands.step]
    filled = values.sharing_memory(operands.value[written & (operands.step < birth.step)])
    unfilled = values.sharing_memory(blank) & ~filled
    return _function_with(
        birth, _suspects(birth) & unfilled, (Role.RESULT, Role.SAVED, Role.HANDED)
    )


def _suspects(birth: Hop) -> Column:
    """Which values lie in the memory of the step's operands or of its result."""
    read = [birth.value, *(source.value for source in birth.reading.sources)]
    return query.arrays_of(birth.recording).values.sharing_memory(np.array(read))


def _function_with(birth: Hop, suspects: Column, roles: tuple[Role, ...]) -> Writer | None:
    """The last custom Function before the step with a suspect in one of these roles."""
    recording, (*_, values, scopes) = birth.recording, query.arrays_of(birth.recording)
    ports = query.all_ports(recording)
    ports = ports.where(np.isin(ports.role, roles) & (ports.value != NONE) & suspects[ports.value])
    first = scopes.first[ports.scope]
    fits = (scopes.kind[ports.scope] == ScopeKind.FUNCTION.value) & (first <= birth.step)
    # One that only hands on what another made is the less likely.
    made_it = fits & (values.producer[ports.value] >= first)
    if not len(calls := ports.scope[made_it if made_it.any() else fits]):
        return None
    spot = blame_scope(recording, int(calls.max()))
    name = f"{spot.label}.backward" if spot.phase == "backward" else spot.label
    return Writer(spot, f"comes out of `{name}`", _CHECK_THE_KERNEL)


def callee_at(recording: Store, step: int) -> str:
    """What the user's code called at a step, such as `torch.load`; empty if that is no name."""
    site = query.site_of(recording, step)
    text = query.source_line(recording, site).encode(errors="replace")[site.column if site else 0 :]
    found = re.match(r"([\w.]+)\(", text.decode(errors="replace"))
    return found[1] if found else ""
