import json

import pytest

from gradwalk.viz.cli import main
from support import record_source

SCRIPT = """\
import torch
w = torch.tensor([1.0, 2.0], requires_grad=True)
h = w
for t in range(3):
    h = h * {}
h.sum().backward()
"""


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, factor in (("a", "2"), ("b", "(2 + (t == 1))")):
        record_source(SCRIPT.format(factor)).save(f"{name}.gradwalk")
    return "a.gradwalk", "b.gradwalk"


def test_the_report_names_the_line_the_values_and_the_parameter(runs, capsys):
    assert main(["diff", *runs]) == 1
    out = capsys.readouterr().out
    assert "The runs part in the forward: mul gives another result" in out
    assert "element [1]: 8 in A, 12 in B" in out
    assert "script.py:5, iteration 1 of the loop at line 4" in out
    assert "5 │ h = h * (2 + (t == 1))" in out
    assert "gradwalk b.gradwalk --at " in out
    assert "w  element [0]: 8 in A, 12 in B" in out


def test_json(runs, capfd):
    assert main(["diff", *runs, "--json"]) == 1
    data = json.loads(capfd.readouterr().out)
    spot = data["parting"]["a"]
    assert (spot["op"], spot["line"], spot["within"][0]["iteration"]) == ("aten.mul.Tensor", 5, 1)
    assert [(row["name"], row["a"], row["b"]) for row in data["parameters"]] == [("w", 8, 12)]


def test_a_tolerance_can_make_them_agree(runs, capsys):
    assert main(["diff", *runs, "--rtol", "0.5"]) == 0
    assert "The runs agree." in capsys.readouterr().out


def test_a_script_against_a_recording(runs, tmp_path):
    (tmp_path / "a.py").write_text(SCRIPT.format(2))
    assert main(["diff", "a.py", runs[0]]) == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.gradwalk"], "required: B"),
        (["a.gradwalk", "lost.gradwalk"], "lost.gradwalk"),
        (["a.gradwalk", "b.gradwalk", "--rtol", "nan"], "not a tolerance"),
    ],
)
def test_bad_usage(runs, capsys, words, cause):
    assert main(["diff", *words]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("start", "status", "words"),
    [("pass", 2, "nothing was compared"), ("torch.ones(1)", 0, "both scripts failed")],
)
def test_scripts_that_fail_alike(runs, capsys, start, status, words):
    record_source(f"import torch\n{start}\nimport a_missing_package").save("c.gradwalk")
    assert main(["diff", "c.gradwalk", "c.gradwalk"]) == status
    assert words in "".join(capsys.readouterr())
