"""Generated nested programs against the plain loop. Each part maps two tensors to two."""

import os

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.control_flow import check, random


def write_to_a_view(a, b, w):
    y = a * b
    y[1:].mul_(w[0]).sin_()
    return y, b


def without_grad(a, b, w):
    with torch.no_grad():
        scale = a.cos()
    return a * scale, b


STEPS = {
    "mix": lambda a, b, w: ((a * w + b).tanh(), a),
    "swap": lambda a, b, w: (b, a),
    "twice": lambda a, b, w: ((a * b).sin(),) * 2,
    "capture": lambda a, b, w: (w, b.cos()),
    "constant": lambda a, b, w: (a, torch.ones_like(b)),
    "detach": lambda a, b, w: (a.detach() * b, b),
    "dropout": lambda a, b, w: (F.dropout(a, 0.3) + b, b),
    "relu": lambda a, b, w: ((a - b).relu_(), b * w),
    "views": lambda a, b, w: torch.stack([a * w, b.sin()], 1).unbind(1),
    "atan2": lambda a, b, w: (torch.atan2(a, b * b + 1), b[0].expand(3)),
    "write": write_to_a_view,
    "no_grad": without_grad,
}


def run(part, ops, a, b, w):
    kind, *rest = part
    if kind in STEPS:
        return STEPS[kind](a, b, w)

    def block(index):
        return lambda a, b: tuple(run(rest[index], ops, a, b, w))

    if kind == "then":
        return block(1)(*block(0)(a, b))
    if kind == "cond":
        return ops.cond(a.sum() > 0.123, block(0), block(1), (a, b))
    if kind == "switch":
        return ops.switch((b > 0.123).sum() - 1, [block(0), block(1), block(0)], (a, b))
    _, count, flag = rest
    if kind == "while_loop":
        limit = count - flag * (a[0] > 0.123).long()
        init = torch.tensor(0), (a, b)
        return ops.while_loop(lambda i, _: i < limit, lambda i, s: (i + 1, block(0)(*s)), init)[1]
    xs = torch.stack([b * (n + 1) / 2 for n in range(count)])
    if kind == "scan":
        last, ys = ops.scan(block(0), a, xs, reverse=flag)
        return last, ys.mean(0)
    first, second = ops.map(lambda x: block(0)(a, x), xs)
    return first[-1], ops.associative_scan(torch.add, second, 0, flag).mean(0)


def extend(parts):
    pairs = st.tuples(st.sampled_from(["then", "cond", "switch"]), parts, parts)
    kinds = st.sampled_from(["scan", "while_loop", "map"])
    return pairs | st.tuples(kinds, parts, st.integers(1, 3), st.booleans())


STEP = st.tuples(st.sampled_from(list(STEPS)))
PROGRAMS = extend(STEP | extend(STEP | extend(STEP)))


@settings(
    max_examples=int(os.environ.get("GRADWALK_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(PROGRAMS, st.tuples(*[st.booleans()] * 3), st.booleans())
def test_programs(part, needs, uses_both):
    def program(ops, a, b, w):
        results = ops.cond(True, lambda: run(part, ops, a, b, w), print)
        return results if uses_both else results[0]

    rows = random(3, 3, grad=False)
    check(program, *(row.clone().requires_grad_(on) for row, on in zip(rows, needs, strict=True)))
