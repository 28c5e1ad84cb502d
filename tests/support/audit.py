"""Checks a recording against itself: by running its steps again, and by measuring its values."""

import math
from functools import reduce

import numpy as np
import pytest
import torch

from gradwalk.tracer import Recording
from gradwalk.tracer.recorder import Options
from gradwalk.tracer.recorder.recorder import Recorder
from gradwalk.tracer.store import NONE, Run, ScopeKind, StepFlag, ValueFlag


def record_call(function, **options):
    """The function's result and its recording, with no loops or names."""
    own = getattr(function, "func", function).__code__.co_filename
    recorder = Recorder(Options(**options), Run(), lambda file: "test" if file == own else None)
    with recorder:
        result = function()
    return result, Recording.of(recorder.finish())


def bits(result):
    """What two results must share to be the same: of a tensor, its layout and every bit."""

    def of(leaf):
        if not torch.is_tensor(leaf):
            return repr(leaf) if isinstance(leaf, (float, complex)) else leaf
        if leaf.is_nested:
            return bits(leaf.detach().unbind())
        form = leaf.dtype, leaf.shape, leaf.layout, leaf.layout == torch.strided and leaf.stride()
        if leaf.is_meta:
            return form
        leaf = leaf.int_repr() if leaf.is_quantized else leaf.detach().to_dense()
        dense = torch.empty(leaf.numel(), dtype=leaf.dtype).copy_(leaf.reshape(-1))
        return form, dense.view(torch.uint8).numpy().tobytes()

    return [of(leaf) for leaf in torch.utils._pytree.tree_leaves(result)]


def ops(recording):
    return [recording.text(op) for op in recording.tables.steps.op]


def steps_of(recording, op):
    return [recording.step(i) for i, found in enumerate(ops(recording)) if op in found.split(".")]


def scopes_of(recording, kind):
    return [recording.scope(i) for i in np.flatnonzero(recording.tables.scopes.kind == kind)]


def named(recording, name):
    names = recording.tables.values.name
    return [recording.value(i) for i, text in enumerate(names) if recording.text(text) == name]


def audit(recording, batched=False):
    """Under `vmap` a gradient is `batched`: it has more dimensions than its primal."""
    check_structure(recording)
    if not batched:
        check_gradient_shapes(recording)
    check_statistics(recording)
    check_replay(recording)


def check_structure(recording):
    steps, scopes = recording.tables.steps, recording.tables.scopes
    ids = np.arange(len(steps))
    assert (scopes.first[steps.scope] <= ids).all() and (ids < scopes.stop[steps.scope]).all()
    parents = scopes.parent[1:]
    assert (parents >= 0).all() and (parents < np.arange(1, len(scopes))).all()
    assert (scopes.first[parents] <= scopes.first[1:]).all()
    assert (scopes.stop[1:] <= scopes.stop[parents]).all()
    assert (scopes.first <= scopes.stop).all() and (np.diff(scopes.first) >= 0).all()
    assert (steps.origin < ids).all() and (np.diff(recording.tables.operands.step) >= 0).all()
    assert (recording.tables.values.content != NONE).all()
    operators = scopes.kind == ScopeKind.OPERATOR
    assert (scopes.stop[operators] > scopes.first[operators]).all()


def check_gradient_shapes(recording):
    ports = recording.tables.ports
    for value, primal in zip(ports.value.tolist(), ports.primal.tolist(), strict=True):
        if primal != NONE:
            assert recording.value(value).type.shape == recording.value(primal).type.shape


def check_statistics(recording):
    _, firsts = np.unique(recording.tables.values.content, return_index=True)
    for value in map(recording.value, firsts.tolist()):
        if not value.kept or not value.type.size:
            continue
        array = recording.array(value.id)
        with np.errstate(all="ignore"):
            wide = np.abs(array.astype(complex)) if array.dtype.kind == "c" else array.astype(float)
        nans = np.isnan(array).sum() if array.dtype.kind == "c" else np.isnan(wide).sum()
        finite = wide[np.isfinite(wide)]
        assert (value.statistics.nans, value.statistics.infs) == (
            nans,
            wide.size - finite.size - nans,
        )
        if finite.size:
            assert (value.statistics.minimum, value.statistics.maximum) == (
                finite.min(),
                finite.max(),
            )
            slack = 1e-5 * np.abs(finite).max()
            assert value.statistics.mean == pytest.approx((finite / finite.size).sum(), abs=slack)
        norm = math.nan if nans else np.hypot.reduce(np.abs(wide.ravel()))
        assert value.statistics.norm == pytest.approx(norm, rel=1e-5, abs=0, nan_ok=True)


def check_replay(recording):
    """Each step, given the recorded inputs and arguments, gives the recorded outputs."""
    for step in map(recording.step, range(len(recording))):
        operator = _repeatable(recording, step)
        if operator is None:
            continue
        inputs = [recording.tensor(operand.value) for operand in step.inputs]
        arguments = {name: _decode(item, inputs) for name, item in step.arguments.items()}
        schema = operator._schema.arguments
        positional = [
            arguments.pop(a.name) for a in schema if a.name in arguments and not a.kwarg_only
        ]
        result = operator(*positional, **arguments)
        results = [t for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t)]
        for again, operand in zip(results, step.outputs, strict=False):
            recorded = recording.tensor(operand.value)
            if recorded is not None and again.layout == torch.strided:
                loose = {"rtol": 1e-3, "atol": 1e-4} if again.dtype == torch.float32 else {}
                torch.testing.assert_close(
                    recorded, again, equal_nan=True, msg=lambda m, s=step: f"{s}\n{m}", **loose
                )


# These depend on strides or on sparse layouts, which a recorded value does not keep, or return
# scratch memory.
_UNREPEATABLE = (
    "as_strided", "_reshape_alias", "set_", "sparse", "_values", "_indices", "coalesce", "to_dense",
    "empty", "mkldnn_rnn", "resize", "lift_fresh", "_embedding_bag", "_ctc_loss",
)  # fmt: skip


def _repeatable(recording, step):
    if not step.op.startswith("aten.") or any(part in step.op for part in _UNREPEATABLE):
        return None
    values = [recording.value(operand.value) for operand in step.inputs]
    if not all(value.kept and not value.flags & ValueFlag.UNINITIALISED for value in values):
        return None
    if not step.arguments or step.flags & StepFlag.FAILED:
        return None
    operator = reduce(getattr, step.op.split("."), torch.ops)
    return None if torch.Tag.nondeterministic_seeded in operator.tags else operator


def _decode(item, inputs):
    if isinstance(item, list):
        return [_decode(part, inputs) for part in item]
    if not isinstance(item, dict):
        return item
    ((kind, text),) = item.items()
    if kind == "torch":
        return torch.device(text) if text in ("cpu", "meta") else getattr(torch, text)
    return inputs[text] if kind == "tensor" else {"float": float, "complex": complex}[kind](text)
