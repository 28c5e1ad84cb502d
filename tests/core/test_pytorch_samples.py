"""PyTorch's own samples: `hop_db` for the operators, and `op_db` as the body of a `scan`.

By default a slice of `op_db` runs. `make op-db` runs all of it, and prints the counts.
"""

import os
import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradwalk import core
from gradwalk.core.observer import observing
from support.control_flow import Spy, assert_same, check, derivatives, plain

EVERYTHING = bool(os.environ.get("GRADWALK_ALL_OP_DB"))


def looped(ops, info, sample):
    """Two iterations of the operator. Its differentiable arguments are the scan's `xs`."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [p for p, leaf in enumerate(leaves) if getattr(leaf, "requires_grad", False)]

    def step(carry, slices):
        given = dict(zip(places, slices or (), strict=True))
        first, args, kwargs = tree_unflatten([given.get(p, x) for p, x in enumerate(leaves)], spec)
        results = tree_leaves(info.op(first, *args, **kwargs))
        return carry, [result for result in results if isinstance(result, torch.Tensor)]

    def function(*inputs):
        xs = [torch.stack([x, x]) for x in inputs]
        _, ys = ops.scan(step, torch.zeros(()), xs or None, length=2)
        # So that the cotangents have other strides than those that formulas are captured with.
        return [y.permute(*reversed(range(y.ndim))) for y in ys]

    return function, [leaves[p] for p in places]


def outcome(info, sample):
    """ "core", or why the call was handed back; None if the plain loop cannot run the sample."""
    for order in (2, 1):
        try:
            expected = derivatives(*looped(plain, info, sample), order=order)
            break
        except (RuntimeError, TypeError, ValueError):
            continue
    else:
        return None
    function, inputs = looped(core, info, sample)

    def compare(function):
        found = derivatives(function, inputs, order=order)
        assert_same(found, expected, exact_nones=False, rtol=1e-6, atol=1e-6)

    reasons = set()
    for residuals in ("save", "recompute"):
        with observing(spy := Spy(residuals)):
            compare(function)
        reasons |= spy.reasons
    with suppress(core.CaptureError):
        graph = core.trace(function, *inputs)
        # The random operators' samples call `manual_seed`, which is no part of a graph.
        if not any(getattr(node.op, "is_random", False) for node in graph.block.walk()):
            compare(graph)
    return min(reasons, default="core")


@pytest.mark.filterwarnings("ignore")
def test_op_db():
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [
        info
        for info in op_db
        if info.supports_autograd and torch.float64 in info.supported_backward_dtypes("cpu")
    ]
    counts, wrong = Counter(), []
    for info in infos if EVERYTHING else infos[::9]:
        torch.manual_seed(0)
        samples = info.sample_inputs("cpu", torch.float64, requires_grad=True)
        try:
            outcomes = {outcome(info, s) for s in islice(samples, None if EVERYTHING else 3)} - {
                None
            }
        except Exception as error:
            wrong.append(f"{info.full_name}: {error!r}")
            continue
        handed_back = sorted(outcomes - {"core"})
        counts["handed back" if handed_back else "core" if outcomes else "no sample runs"] += 1
        if outcomes != {"core"}:
            print(info.full_name, *handed_back[:1], sep=": ")
    print(f"{dict(counts)}, wrong: {len(wrong)}")
    assert not wrong, "\n".join(wrong)
    assert counts["core"] >= 0.9 * counts.total()


@pytest.mark.parametrize("name", ["cond", "switch", "while_loop", "scan", "map"])
def test_hop_db(name, monkeypatch):
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import hop_db

    infos = [info for info in hop_db.hop_db if info.name == name]
    if not infos:
        pytest.skip(f"this version of PyTorch has no {name}")
    for info in infos:

        def program(ops, *args, info=info):
            home = sys.modules[f"torch._higher_order_ops.{name}"]
            for module in (torch, torch._higher_order_ops, home, hop_db):
                monkeypatch.setattr(module, name, getattr(ops, name), raising=False)
            return info.op(*args)

        for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
            check(program, sample.input, *sample.args)
