"""The main screens. After a change that is meant, run `make snapshots` and read the diff."""

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gradwalk.viz.ui.app import Debugger
from support import record_case
from support.graphs import recorded
from support.ui import LARGE, SMALL, User, opened, piloted

# No random numbers, and only arithmetic that every machine rounds alike.
TRAINING = """
    import torch
    weight = (torch.arange(24.0).reshape(4, 6) / 32 - 0.25).requires_grad_()
    for epoch in range(4):
        state = torch.ones(4, 6)
        for _ in range(6):
            state = state * weight + 0.5
        loss = state.sum()
        loss.backward()
        with torch.no_grad():
            weight -= weight.grad / 16
        weight.grad = None
        print("epoch", epoch)
"""
SIZES = pytest.mark.parametrize("size", [LARGE, SMALL], ids=["160x48", "80x24"])


class Screen(SingleFileSnapshotExtension):
    _file_extension = "txt"
    _write_mode = WriteMode.TEXT


async def compare(user, snapshot, screens):
    for name, keys in screens.items():
        await user.press(*keys.split())
        assert user.text() + "\n" == snapshot(name=name, extension_class=Screen)


@SIZES
@piloted
async def test_nan(size, snapshot):
    async with opened(record_case("scan_particle_drag"), size) as user:
        screens = {"opening": "", "why": "w W", "joint": "! ! m v", "source": "3", "help": "?"}
        await compare(user, snapshot, screens)


@SIZES
@piloted
async def test_training(size, snapshot):
    async with opened(recorded(TRAINING), size) as user:
        screens = {
            "overview": "6",
            "values": "] n ] ] 4",
            "table": "x",
            "timeline": "m 5",
            "parameters": "6 6 6 6 6",
            "memory": "6 o 6",
            "search": "1 / w e",
        }
        await compare(user, snapshot, screens)


@pytest.mark.parametrize("keys", ["", "t"], ids=["dark", "light"])
def test_colours(keys, snap_compare, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)

    async def prepare(pilot):
        await User(pilot).settle()
        await User(pilot).press(*keys)

    app = Debugger(record_case("scan_particle_drag"))
    assert snap_compare(app, terminal_size=LARGE, run_before=prepare)
