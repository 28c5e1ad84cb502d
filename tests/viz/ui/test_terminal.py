"""The command itself, with and without a terminal."""

import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradwalk.viz import ui
from gradwalk.viz.cli import main
from gradwalk.viz.ui.keys import ALL_COMMANDS
from support.graphs import recorded
from support.ui import DOUBLING

OPEN = """
import sys
from gradwalk.viz.cli import main
status = main(sys.argv[1:])
print("status", status, "torch" in sys.modules)
"""


@pytest.fixture
def saved(tmp_path):
    recorded(DOUBLING).save(tmp_path / "run.gradwalk")
    return str(tmp_path / "run.gradwalk")


def test_without_a_terminal_the_script_does_not_run(tmp_path, capfd):
    script = tmp_path / "script.py"
    script.write_text("print('it ran')")
    assert main([str(script)]) == 2
    printed = capfd.readouterr()
    assert "no terminal" in printed.err and printed.out == ""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--at", "999"], "the steps are 0 to"),
        (["--at=-1"], "--at -1"),
        (["--tour", "no.toml"], "no.toml"),
    ],
)
def test_bad_flags_get_one_line(saved, flags, cause, capfd, monkeypatch):
    monkeypatch.setattr(ui, "require_terminal", lambda: None)
    assert main([saved, *flags]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_a_saved_recording_opens_in_a_terminal_without_torch(saved):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "160", "LINES": "48"}
    command = [sys.executable, "-c", OPEN, saved, "--at", "5"]
    child = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    seen = b""
    try:
        for awaited, keys in (
            (b"iteration 1 of 0", b"m"),
            (b"threshold_backward", b"q"),
            (b"status 0 False", b""),
        ):
            while awaited not in seen:
                assert select.select([ours], [], [], 120)[0], seen[-2000:]
                seen += os.read(ours, 1 << 16)
            os.write(ours, keys)
    finally:
        child.kill()
        child.wait()
        os.close(ours)
        os.close(theirs)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[3] / "docs" / "ui.md").read_text(encoding="utf-8")
    keys = [key for command in ALL_COMMANDS for key in command.keys]
    assert len(keys) == len(set(keys))
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(("name", "opens"), [("SIGINT", 1), ("SIGTERM", 0), ("SIGHUP", 0)])
def test_only_ctrl_c_opens_the_ui_on_a_run_that_a_signal_ended(tmp_path, name, opens):
    script = tmp_path / "script.py"
    script.write_text(f"import signal, torch\ntorch.ones(1)\nsignal.raise_signal(signal.{name})")
    stub = "from gradwalk.viz import ui\nui.require_terminal = lambda: None\n"
    stub += "ui.view = lambda *_, **__: print('the UI opens')\n"
    ran = subprocess.run(
        [sys.executable, "-c", stub + OPEN, script], capture_output=True, text=True
    )
    assert ran.stdout.count("the UI opens") == opens
    assert f"status {0 if opens else 128 + getattr(signal, name)} " in ran.stdout
