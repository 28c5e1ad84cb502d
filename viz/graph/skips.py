"""Keeps a skip connection's gradient out of the closed module that it goes round.

Autograd adds two gradients as soon as it has the second, which is within the module's backward.
Left there, the sum would be shown as what the module hands on.
"""

from collections import defaultdict

import numpy as np

from ...tracer.store import NONE, StepFlag
from .boundary import ports_within, unpack
from .ends import is_parameter
from .facts import Facts
from .model import NodeKind
from .part import Part, step_part

_MOST_STEPS = 5_000


def take_out_sums(facts: Facts, box: Part) -> list[Part]:
    """The sums in a module's backward that add a gradient from elsewhere. They leave `box`."""
    if not box.backward or len(box.ranges) > 1 or box.stop - box.first > _MOST_STEPS:
        return []
    flags = facts.tables.steps.flags[box.first : box.stop]
    steps = (box.first + np.flatnonzero(flags & StepFlag.ACCUMULATES.value)).tolist()
    received, handed, _ = ports_within(facts, box.ranges)
    read_inside = {NONE, *unpack(received)[1].tolist()}
    own: defaultdict[int, list[int]] = defaultdict(list)
    """For each of the module's own gradients, the values to whose sums it is yet to be added."""
    for value, primal in zip(*(column.tolist() for column in unpack(handed)), strict=True):
        own[value].append(primal)
    sums = []
    for part in (step_part(facts, step, True) for step in steps if step > box.first):
        shares, results, _ = facts.operands(part.first)
        if part.kind != NodeKind.SUM or len(shares) != 2 or not results:
            continue
        first, second = (own[share] for share in shares)
        # `add` hands one tensor to both its inputs, so the two shares may be the same tensor.
        common = [primal for primal in first if second.count(primal) > (first is second)]
        outward = [(held, p) for held in (second, first) for p in held if p not in read_inside]
        if common:
            first.remove(common[0])
            second.remove(common[0])
            own[results[0]].append(common[0])
        elif outward and not is_parameter(facts, outward[0][1]):
            held, primal = outward[0]
            held.remove(primal)
            part.settled = box.settled
            sums.append(part)
    firsts = [box.first, *(part.stop for part in sums)]
    stops = [*(part.first for part in sums), box.stop]
    box.ranges = [(first, stop) for first, stop in zip(firsts, stops, strict=True) if first < stop]
    return sums
