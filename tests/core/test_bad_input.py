"""An error names the operator, the user's line, the argument and both sides."""

import pytest
import torch

from gradwalk.core import (
    OperatorError,
    associative_scan,
    cond,
    differentiate,
    map,
    scan,
    switch,
    trace,
    while_loop,
)

X, XS, YES = torch.ones(2), torch.ones(3, 2), torch.tensor(True)


def keep(carry, x):
    return carry, x


CASES = {
    "init is f32[2], but combine_fn's carry is f32[]": lambda: scan(lambda c, x: (c[0], x), X, XS),
    "init['h'] is f32[2], but combine_fn's carry['h'] is f64[2]": lambda: scan(
        lambda c, x: ({"h": x.double()}, x), {"h": X}, XS
    ),
    "init has the structure f32[2], but combine_fn's carry has (f32[2], f32[2])": lambda: scan(
        lambda c, x: ((c, c), x), X, XS
    ),
    "combine_fn must return (carry, y), but returned f32[2]": lambda: scan(torch.add, X, XS),
    "an earlier y is f32[1], but combine_fn's y is f32[2]": lambda: scan(
        lambda c, x: (c, c[:x]), X, torch.tensor([1, 2])
    ),
    "xs[1] has length 2 in dimension 0, but xs[0] has length 3": lambda: scan(keep, X, (XS, X)),
    "xs is f32[3, 2], which has no dimension -3": lambda: scan(keep, X, XS, dim=-3),
    "length is 2, but xs has length 3": lambda: scan(keep, X, XS, length=2),
    "length must be an int of 0 or more, but is -1": lambda: scan(keep, X, None, length=-1),
    "xs must be a tensor, but is a Python int": lambda: scan(keep, X, 3),
    "combine_fn must be callable, but is f32[2]": lambda: scan(X, X, XS),
    "xs['b'] has length 2 in dimension 0, but xs['a']": lambda: map(print, {"a": XS, "b": X}),
    "pred must be a number or a tensor of one element, but is f32[2]": lambda: cond(X, int, int),
    "operands must be a tuple or list, but is f32[2]": lambda: cond(YES, abs, abs, X),
    "true_fn's result is f32[2], but false_fn's result is f32[]": lambda: trace(
        lambda x: cond(YES, x.sin, x.sum), X
    ),
    "branches[0]'s result has the structure f32[2], but branches[1]'s result has [": lambda: trace(
        lambda x: switch(YES * 0, [x.sin, lambda: [x]]), X
    ),
    "index must be an integer, but is f32[]": lambda: switch(X[0], [int]),
    "index must be an integer, but is c64[]": lambda: switch(X[0] * 1j, [int]),
    "but is a NumPy bool": lambda: cond(X.numpy()[0] > 0, int, int),
    "args[1] is 2.0, but the graph holds the 2": lambda: trace(torch.pow, X, 2)(X, 2.0),
    "args[0] is array([1., 1.]": lambda: trace(torch.tensor, X.numpy())(X.numpy()),
    "branches is empty": lambda: switch(0, []),
    "cond_fn's result must be a number or a tensor of one element, but is bool[2]": lambda: (
        while_loop(lambda x: x > 0, torch.neg, (X,))
    ),
    "carried_inputs[0] is i64[], but body_fn's result[0] is f32[]": lambda: while_loop(
        lambda i: i < 2, lambda i: (i + 0.5,), (YES * 0,)
    ),
    "a slice of xs is f32[2], but combine_fn's result is f32[]": lambda: associative_scan(
        torch.dot, XS, 0
    ),
    "combine_mode must be": lambda: associative_scan(torch.add, XS, 0, combine_mode="fast"),
    "args[0] is f32[2], but this call's args[0] is f32[3, 2]": lambda: trace(torch.sin, X)(XS),
    "args[1] is 3, but the graph holds the 2": lambda: trace(torch.pow, X, 2)(X, 3),
    "wrt holds 1, but the inputs are 0 to 0": lambda: differentiate(trace(torch.sin, X), 1),
    "wrt holds 0, but that input is bool[]": lambda: differentiate(trace(torch.clone, YES), 0),
    "residuals must be": lambda: differentiate(trace(torch.sin, X), residuals="keep"),
    "graph must be a result of trace": lambda: differentiate(torch.sin),
}


@pytest.mark.parametrize("message", CASES)
def test_message(message):
    with pytest.raises(OperatorError, match=r"^\w+ at test_bad_input.py:\d+: ") as raised:
        CASES[message]()
    assert message in str(raised.value)


def test_pytorchs_own_operator_in_a_body():
    with pytest.raises(OperatorError, match="cannot run in a body"):
        map(lambda x: torch.ops.higher_order.cond(YES, torch.sin, torch.cos, (x,)), XS)


def test_an_exception_in_a_body_leaves_nothing_behind():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ZeroDivisionError):
        map(lambda row: cond(YES, lambda: 1 / 0, int), XS * x)
    assert not torch._C._len_torch_dispatch_stack()
    assert torch.is_autocast_cache_enabled()
    assert map(torch.sin, x).grad_fn.name() == "ControlFlowBackward"
