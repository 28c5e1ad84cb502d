"""The bindings that stand in for operators' own calls must be those operators."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradwalk.tracer.torch_private import BINDINGS

pytestmark = pytest.mark.filterwarnings("ignore")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(tree_map_only(torch.Tensor, torch.clone, (func, args, kwargs or {})))
        return func(*args, **kwargs or {})


def test_each_binding_makes_the_call_that_it_was_given():
    from torch.testing._internal.common_methods_invocations import op_db

    names = {name.split(".")[1].rstrip("_") for name in BINDINGS}
    names |= {"nn.functional.relu", "rsub", "__rmul__"}
    with Calls() as given:
        torch.relu_(torch.ones(1))
        for info in (info for info in op_db if info.name in names):
            for sample in info.sample_inputs("cpu", torch.float32):
                info.op(sample.input, *sample.args, **sample.kwargs)
                if info.inplace_variant and not sample.broadcasts_input:
                    info.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        torch.ones(1, requires_grad=True).detach()
    calls = [call for call in given.calls if str(call[0]) in BINDINGS]
    assert {str(func) for func, _, _ in calls} == set(BINDINGS)
    for func, args, kwargs in calls:
        expected = repr((func, args, kwargs))
        with Calls() as made:
            BINDINGS[str(func)](*tree_map_only(torch.Tensor, torch.Tensor.detach, args), **kwargs)
        assert repr(made.calls[-1]) == expected
