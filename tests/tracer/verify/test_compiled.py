"""A compiled function's first call against its eager run. Inductor is too slow for a test."""

import ctypes

import pytest

from gradwalk.tracer.analysis import check
from support import record_source

# See landlock_create_ruleset(2).
LANDLOCK_VERSION = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1)
pytestmark = pytest.mark.skipif(
    LANDLOCK_VERSION < 3, reason="this kernel cannot confine a compiler"
)

SCRIPT = """
import os, subprocess, tempfile, torch
torch.manual_seed(0)
def backend(graph, _inputs):
    {prepare}
    return lambda *args: [{output} for y in graph(*args)]
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), {last})
compiled = torch.compile(model, backend=backend)
for _ in range(2):
    compiled(torch.randn(8, 4)).square().sum().backward()
assert model[1].num_batches_tracked == 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))


def recorded(output="y", prepare="pass", last="torch.nn.ReLU()", verify="auto"):
    source = SCRIPT.format(output=output, prepare=prepare, last=last)
    recording = record_source(source, verify=verify)
    assert recording.run.ending.kind == "finished", recording.run.ending.traceback
    return recording


@pytest.mark.parametrize(
    ("output", "kind", "phase"),
    [
        ("y * (1 + 1e-6)", "verified", "backward"),
        ("1.1 * y", "torch_mismatch", "forward"),
        ("1.1 * y - 0.1 * y.detach()", "torch_mismatch", "backward"),
    ],
)
def test_only_a_difference_beyond_rounding_is_a_mismatch(output, kind, phase):
    (verdict,) = recorded(output).run.verdicts
    assert (verdict.kind, verdict.details.phase, verdict.site.line) == (kind, phase, 9)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"last": "torch.nn.Dropout()"}, "random"),
        ({"prepare": "subprocess.run(['no-such-compiler'])"}, "no-such-compiler"),
    ],
)
def test_what_cannot_be_compared_is_unverified(change, reason):
    (verdict,) = recorded(**change).run.verdicts
    assert (verdict.kind, reason in verdict.message) == ("unverified", True)


def test_a_compiler_can_write_only_to_its_own_folder(tmp_path):
    (tmp_path / "kept").write_text("as it was")
    shell = "echo > $TMPDIR/kernel; echo > kept; echo > new; mv kept moved; rm -f kept"
    (verdict,) = recorded(prepare=f"subprocess.run({shell!r}, shell=True)").run.verdicts
    assert verdict.kind == "verified"
    assert (tmp_path / "cache/gradwalk/kernel").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "kept"]
    assert (tmp_path / "kept").read_text() == "as it was"


def test_without_verification_a_note_says_that_nothing_was_compiled():
    (note,) = check(recorded(verify=False))
    assert (note.kind, "torch.compile" in note.message) == ("undecided", True)
