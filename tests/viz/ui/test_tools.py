import numpy as np
import torch

from support import record_case, record_source
from support.graphs import recorded
from support.ui import DOUBLING, opened, piloted


@piloted
async def test_export_writes_each_iteration(tmp_path):
    async with opened(record_case("scan_particle_drag")) as user:
        await user.answer("e", f"{tmp_path}/my pictures dot")
        assert len(list((tmp_path / "my pictures").rglob("backward-00?.dot"))) == 5
        assert "Wrote" in user.status
        (tmp_path / "file").touch()
        await user.answer("e", f"{tmp_path}/file/below dot")
        assert user.status.startswith("✗")


@piloted
async def test_a_value_is_saved_but_no_file_is_overwritten(tmp_path):
    async with opened(recorded(DOUBLING), at=5) as user:
        await user.answer("ctrl+s", f"{tmp_path}/h.npy")
        await user.press("]")
        await user.answer("ctrl+s", f"{tmp_path}/h.npy")
        assert "exists" in user.text()
        await user.enter(f"{tmp_path}/missing/h.pt")
        assert "Cannot write" in user.text()
        await user.enter(f"{tmp_path}/h.pt")
    assert np.load(tmp_path / "h.npy").tolist() == [4.0]
    assert torch.load(tmp_path / "h.pt").tolist() == [8.0]


@piloted
async def test_the_console_evaluates_and_recalls():
    async with opened(recorded(DOUBLING), at=5) as user:
        await user.answer("=", "h * 100")
        await user.enter("1 / 0")
        assert "tensor([400.])" in user.text("values")
        assert "ZeroDivisionError" in user.text("values")
        await user.press("up", "up")
        assert user.app.focused.value == "h * 100"
        await user.press("escape", "s")
        assert user.step.id == 6


@piloted
async def test_a_rerun_keeps_the_place_and_a_failed_one_keeps_the_run():
    edited = record_source(
        DOUBLING.replace("w = torch.tensor(2.0", "torch.ones(1)\n    w = torch.tensor(3.0")
    )
    runs = [edited]
    async with opened(recorded(DOUBLING), at=5, rerun=lambda verify: runs.pop()) as user:
        await user.press("m", "r")
        assert user.session.recording is edited and user.where == ("backward", "relu", 1)
        assert "▶ 7" in user.text("source") and "Ran again" in user.status
        await user.press("r")
        assert user.session.recording is edited and user.status.startswith("✗")
    async with opened(edited) as user:
        await user.press("r")
        assert "Open the script itself" in user.status
