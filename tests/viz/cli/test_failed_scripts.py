"""`check` exits 0 only for a script that Python too would end with 0."""

import json

import pytest

from gradwalk.viz.cli import main


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("sys.exit(0)", []),
        ("sys.exit('no data')", [("the script exited with status 1: no data", 3)]),
        ("os.kill(os.getpid(), 15); time.sleep(9)", [("the script was ended by SIGTERM", None)]),
        ("atexit.register(os._exit, 3)", [("the script exited with status 3", None)]),
    ],
)
def test_how_the_script_ends(tmp_path, capfd, ending, expected):
    script = tmp_path / "s.py"
    script.write_text(f"import atexit, os, sys, time, torch\ntorch.ones(1)\n{ending}\n")
    assert main(["check", str(script), "--json"]) == len(expected)
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert [(found["message"], found["line"]) for found in findings] == expected
