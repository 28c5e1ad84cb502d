"""The reference scripts give their expected first finding, and the sound demos give none."""

from pathlib import Path

import pytest
import torch

from support import EXPECTED, record_case, record_file

EXAMPLES = Path(__file__).parents[3] / "examples"
ON_TORCH_2_14 = {
    "scan_ragged_batch": None,
    "associative_scan_gated_default": {"kind": "torch_mismatch", "lines": [13]},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_first_finding(name):
    expected = EXPECTED[name]["finding"]
    if torch.__version__ >= "2.14":
        expected = ON_TORCH_2_14.get(name, expected)
    findings = record_case(name, verify=True).findings()
    if expected is None:
        assert findings == []
        return
    first = findings[0]
    assert first.kind == expected["kind"]
    assert first.line in expected["lines"]
    assert first.phase == expected.get("phase", first.phase)
    if "iterations" in expected:
        assert first.within[-1].iteration in expected["iterations"]
    assert [finding for finding in findings[1:] if finding.severity != "note"] == []


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("chain_rule", []),
        ("joint", []),
        ("atan2", []),
        ("map", []),
        ("while_loop", []),
        ("associative_scan", []),
        ("scan", ["vanishing"]),
        ("cond", ["nonfinite"]),
        ("bug_hunt", ["nonfinite"]),
        ("drag", ["nonfinite"]),
    ],
)
def test_demos(name, kinds):
    findings = record_file(EXAMPLES / f"{name}.py").findings()
    assert [finding.kind for finding in findings if finding.severity != "note"] == kinds
