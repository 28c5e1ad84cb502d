import threading

import pytest
import torch

from gradwalk.tracer import record
from support import record_case, record_source


def test_an_error_raises_with_the_report():
    recording = record_case("scan_particle_drag", verify=True)
    with pytest.raises(AssertionError) as caught:
        recording.assert_healthy()
    (finding,) = recording.findings()
    assert str(finding).startswith("error[nonfinite]: NaN is born in the backward of sqrt")
    assert str(caught.value) == f"{finding}\n\n1 error ({len(recording)} steps, 1 backward pass)"


def test_a_warning_raises_only_if_strict():
    recording = record_case("pose_fit_rotation", verify=True)
    recording.assert_healthy()
    with pytest.raises(AssertionError, match=r"^warning\[cut\]"):
        recording.assert_healthy(strict=True)


def test_a_note_never_raises():
    recording = record_case("cond_two_experts")
    assert [finding.severity for finding in recording.findings()] == ["note"]
    recording.assert_healthy(strict=True)


def test_a_block_in_which_nothing_ran_is_not_healthy():
    with record() as recording:
        pass
    assert recording.findings() == []
    with pytest.raises(AssertionError, match="nothing was recorded"):
        recording.assert_healthy()


def test_nor_is_a_run_that_ends_before_its_passes():
    w = torch.ones(2, requires_grad=True)
    with record(passes=(5, 6)) as recording:
        for _ in range(2):
            w.sum().backward()
    with pytest.raises(AssertionError, match="nothing was recorded"):
        recording.assert_healthy()


def test_the_users_text_cannot_act_on_a_terminal():
    recording = record_source('import torch\nraise ValueError("\\x1b[2J\\n\\x07")  # \x1b\n')
    with pytest.raises(AssertionError, match=r"ValueError: \\x1b\[2J") as caught:
        recording.assert_healthy()
    assert str(caught.value).replace("\n", "").isprintable()


def test_training_that_was_not_seen_is_not_healthy():
    weight = torch.ones(2, requires_grad=True)
    with record() as recording:
        torch.ones(1).exp()
        worker = threading.Thread(target=lambda: weight.sum().backward(), name="trainer")
        worker.start()
        worker.join()
    with pytest.raises(AssertionError, match="trainer"):
        recording.assert_healthy()
