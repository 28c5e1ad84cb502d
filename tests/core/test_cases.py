"""The scripts of tests/cases, with core's operators in the place of PyTorch's."""

import pytest
import torch

from gradwalk import core
from support import CASES, EXPECTED

NAMES = [
    name
    for name, case in EXPECTED.items()
    if "grads" in case and name.startswith(("scan", "cond", "while_loop", "associative_scan"))
]


def run_case(name):
    source = (CASES / f"{name}.py").read_text()
    source = source.replace("torch._higher_order_ops", "gradwalk.core")
    namespace = {"core": core}
    exec(compile(source.replace("torch.cond", "core.cond"), f"{name}.py", "exec"), namespace)
    return namespace


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name):
    namespace = run_case(name)
    for variable, expected in EXPECTED[name]["grads"].items():
        gradient = namespace[variable].grad
        if not any(expected):  # PyTorch's operators fill in zeros, and a direct call does not.
            assert gradient is None
        else:
            torch.testing.assert_close(gradient.flatten(), torch.tensor(expected))


def test_an_edited_capture_raises():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run_case("scan_annealed_decay")
