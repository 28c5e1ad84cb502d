"""The levels of an associative scan, against the plain sums."""

from pathlib import Path

import pytest
import torch

from gradwalk import core
from gradwalk.tracer import load, query, record
from gradwalk.tracer.store import ScopeKind
from support import record_source

FORMAT_1 = Path(__file__).with_name("format1_levels.gradwalk")


def loops(recording):
    return query.scopes_of_kind(recording, ScopeKind.LOOP).tolist()


def prefix_sums(xs):
    return core.associative_scan(torch.add, xs, 0)


def listed(recording, loop):
    def elements(values):
        return [recording.array(value).tolist() for value in values]

    return [(elements(one.taken), elements(one.made)) for one in query.levels(recording, loop)]


@pytest.mark.parametrize("length", range(2, 20))
def test_each_level_makes_the_sums_that_it_is_said_to(length):
    sums = [2**position for position in range(length)]
    with record() as recording:
        prefix_sums(torch.tensor(sums))
    levels = query.levels(recording, *loops(recording))
    assert recording.array(*levels[0].taken).tolist() == sums
    for level in levels:
        for target in level.targets:
            sums[target] += sums[target - level.span]
            assert recording.array(*level.made)[level.row_of(target)] == sums[target]
    assert sums == [2 ** (position + 1) - 1 for position in range(length)]
    assert recording.array(*levels[-1].made).tolist() == sums


@pytest.mark.parametrize("scan", [prefix_sums, torch.vmap(prefix_sums)])
def test_one_element_and_a_batch_have_no_levels(scan):
    with record() as recording:
        scan(torch.ones(1) if scan is prefix_sums else torch.ones(4, 4))
    assert query.levels(recording, *loops(recording)) == []


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_scans_share_leaves_out_the_other_readers(nested, hooked):
    xs = torch.ones(5, requires_grad=True)

    def loss(xs):
        return prefix_sums(xs).sum() + 100 * xs.sum()

    # Under these hooks, core leaves the call to autograd.
    hooks = torch.autograd.graph.save_on_cpu() if hooked else torch.enable_grad()
    with record() as recording, hooks:
        total = core.cond(torch.tensor(True), loss, loss, (xs,)) if nested else loss(xs)
        total.backward(retain_graph=True)
        (2 * total).backward()
    (loop,) = loops(recording)
    assert recording.operator_call(loop).differentiated_by == ("autograd" if hooked else "core")
    (value,) = query.levels(recording, loop)[0].taken
    shares = [query.share(recording, value, loop, p) for p in query.passes(recording).tolist()]
    assert [s.array(recording).tolist() for s in shares] == [[5, 4, 3, 2, 1], [10, 8, 6, 4, 2]]


def test_a_file_of_format_1_gets_the_levels_that_are_recorded_today(tmp_path):
    old = load(FORMAT_1)
    new = record_source(*old.run.sources.values())
    old.save(tmp_path / "again.gradwalk")
    for recording in (old, load(tmp_path / "again.gradwalk")):
        found = [listed(recording, loop) for loop in loops(recording)]
        assert found == [listed(new, loop) for loop in loops(new)]
        assert [made[0] for _, made in found[0]] == [[1, 5], [6], [1, 6], [0, 1, 3, 6, 10]]
        assert [made[0] for _, made in found[1]] == [[1], [0, 1, 3]]
