"""Absurd inputs are refused in one line, without the memory that they would take."""

import json

import pytest

from gradwalk.viz.cli import main
from support import record_source
from support.processes import run_capped

RECURSION = """
    import torch
    def descend(h, depth):
        for _ in range(min(depth, 1)):
            h = descend(h.neg(), depth - 1)
        return h
    descend(torch.ones(1), {})
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check"], "over 16 MiB, the limit for a script"),
        (["record"], "over 16 MiB, the limit for a script"),
        ([__file__, "--tour"], "over 1 MiB, the limit for a tour"),
    ],
)
def test_a_huge_file_is_not_read(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with open("checkpoint.pt", "wb") as file:
        file.truncate(3 << 30)
    outcome = run_capped(*words, "checkpoint.pt")
    (line,) = outcome.stderr.splitlines()
    assert outcome.returncode == 2 and "checkpoint.pt" in line and message in line


@pytest.mark.parametrize("option", ["--memory", "--passes", "--iterations", "--pass", "--depth"])
def test_an_option_of_thousands_of_digits(tmp_path, capfd, option):
    assert main(["export", __file__, "-o", str(tmp_path), option, "9" * 5000]) == 2
    assert len(capfd.readouterr().err.splitlines()) == 1


def test_scopes_are_shown_up_to_their_limit_and_refused_past_it(tmp_path, capfd):
    path = str(tmp_path / "deep.gradwalk")
    record_source(RECURSION.format(250)).save(path)
    assert main(["show", path, "--json"]) == 0
    loops = json.loads(capfd.readouterr().out)["loops"]
    assert [len(loop["within"]) for loop in loops] == list(range(250))

    record_source(RECURSION.format(251)).save(path)
    for words in (["show"], ["show", "--json"], ["export", "-o", str(tmp_path / "pictures")]):
        assert main([*words, path]) == 2
        out, error = capfd.readouterr()
        assert not out and error.count("\n") == 1 and "more than 500 deep" in error
    assert main(["check", path]) == 0
