"""Generated programs, run by PyTorch's own operators and by the stand-ins.

All that a script can see must agree, but for the gradients' numbers. PyTorch gets some of those
wrong, so they are compared with the plain Python loop's.
"""

import os
import random
import textwrap
from collections import namedtuple

import pytest
import torch
import torch._higher_order_ops as own
from torch.utils._pytree import tree_flatten, tree_leaves

from gradwalk.tracer import record
from support.audit import audit
from support.control_flow import plain

Pair = namedtuple("Pair", "a b")
CONTAINERS = ["({}, {})", "[{}, {}]", "{{'a': {}, 'b': {}}}", "Pair({}, {})", "({}, [{}])"]
TERMS = [
    "({a} * {w}).tanh()",
    "({a} * {b}).sin()",
    "linear({a}).sigmoid()",
    "{a}.detach() * {w}",
    "{a} + {w}.detach()",
    "{a}.new_ones(3)",
    "{a} * ({w} > 0)",
    "{w} * 2",
    "{a} * {w}.shape[0]",
    "weights[1] + {a}",
    "Halve.apply({a} * {w})",
]
KINDS = ["cond", "cond", "while_loop", "while_loop", "scan", "scan", "map", "associative_scan"]
KINDS += ["switch"] * hasattr(own, "switch")
SHORTEST_SCAN = 0 if hasattr(own, "switch") else 1


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Writer:
    """Writes a function of `x` and `y` whose last statement is a call, with calls inside it."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), 0
        self.choose = self.random.choice

    def program(self):
        lines = [*self.call(depth=self.choose([0, 0, 1]), a="x", b="y"), "return result"]
        return "def program(ops, x, y, u, v, weights, linear):\n" + _indented(lines)

    def term(self):
        a, b = self.random.sample("ab", 2)
        return self.choose(TERMS).format(a=a, b=b, w=self.choose("uv"))

    def function(self, parameters, unpack, returned, depth):
        """Its name and its lines. `returned` has a place for each of two new tensors."""
        self.names += 1
        name, lines = f"f{self.names}", [f"a, b = {unpack}"]
        if depth and self.random.random() < 0.7:
            lines += self.call(depth - 1, "a", "b")
            lines.append("a, b = [t.sum(0) if t.ndim > 1 else t for t in leaves(result)[-2:]]")
        lines.append("return " + returned.format(self.term(), self.term()))
        return name, [f"def {name}({parameters}):", _indented(lines)]

    def call(self, depth, a, b):
        kind, given, returned = self.choose(KINDS), *self.random.choices(CONTAINERS, k=2)
        pair, flag = given.format(a, b), self.choose([False, True])
        length = self.choose([SHORTEST_SCAN, 1, 2, 3])
        rows = f"torch.stack([{b}, {b} * 2, {a}])"
        if kind in ("cond", "switch"):
            made = [self.function("p", "leaves(p)", returned, depth) for _ in range(3)]
            names, lines = [name for name, _ in made], [line for _, f in made for line in f]
            number = flag if kind == "cond" else length
            selector = self.choose([f"torch.tensor({number})"] * 4 + [str(number)])
            branches = ", ".join(names[:2]) if kind == "cond" else f"[{', '.join(names)}]"
            call = f"{selector}, {branches}, ([{a}, {b}],)"
        elif kind == "while_loop":
            name, lines = self.function("i, p", "leaves(p)", f"[i + 1, {returned}]", depth)
            test = f"i < {self.choose([0, 0, 1, 3])}" + " + (u.sum() > 99)" * flag
            call = f"lambda i, p: {test}, {name}, (torch.tensor(0), {pair})"
        elif kind == "scan":
            name, lines = self.function("c, e", "leaves(c)[0], e", "[{}], {}", depth)
            init = self.choose([f"{a} * 1", f"({a} * 1,)"])
            call = f"{name}, {init}, {rows}[:{length}], reverse={flag}"
        elif kind == "map":
            name, lines = self.function("e, p, _", "e, p", returned, depth)
            call = f"{name}, {rows}, {a}, weights[0]"
        else:
            combined = returned.format("l[0] + r[0] + u", "l[1] * r[1]")
            name, lines = "combine", [f"combine = lambda l, r: {combined}"]
            xs = f"({rows}[:{length or 1}], {rows}[:{length or 1}] * v)"
            call = f"{name}, {xs}, 0, {flag}, 'generic'"
        return [*lines, f"result = ops.{kind}({call})"]


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ")


def observe(program, ops, seed):
    """What a script can see of one call: its manners, its results and its gradients."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.float32, torch.float64])
    tensors = [torch.randn(3, dtype=dtype, requires_grad=draw.random() < 0.7) for _ in range(6)]
    linear = torch.nn.Linear(3, 3, dtype=dtype).requires_grad_(draw.random() < 0.7)
    inputs, fired = [*tensors, *linear.parameters()], []
    for position, tensor in enumerate(inputs):
        if tensor.requires_grad:
            tensor.register_hook(lambda g, p=position: fired.append((p, g is None)))
    with torch.set_grad_enabled(trains := draw.random() < 0.9):
        results, spec = tree_flatten(program(ops, *tensors[:4], tensors[4:], linear))
    memory = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    manners = [
        (type(r), r.dtype, r.shape, r.requires_grad, r.untyped_storage().data_ptr() in memory)
        for r in results
    ]
    used = [r for r in results if draw.random() < 0.7 and r.requires_grad]
    if used and trains:
        sum(r.cos().sum() for r in used).backward()
    missing = [tensor.grad is None for tensor in inputs]
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]
    return (spec, manners, missing, sorted(fired)), results, gradients


def _plain_scan(combine_fn, init, xs, reverse):
    if len(xs):
        return plain.scan(combine_fn, init, xs, reverse=reverse)
    return init, xs.detach()


def _plain_associative_scan(combine_fn, xs, *options):
    return plain.associative_scan(lambda *pair: tuple(tree_leaves(combine_fn(*pair))), xs, *options)


LOOPS = type(plain)(
    **vars(plain) | {"scan": _plain_scan, "associative_scan": _plain_associative_scan}
)


def leaves(tree):
    """Dynamo follows this more quickly than the pytree library."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for x in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(x)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADWALK_EXAMPLES", "10"))))
def test_a_script_sees_what_pytorchs_own_operator_gives(seed):
    source = Writer(seed).program()
    print(source)
    exec(source, globals(), defined := {})
    torch.compiler.reset()
    with record() as recording:
        manners, results, gradients = observe(defined["program"], own, seed)
    audit(recording)
    torch.testing.assert_close(gradients, observe(defined["program"], LOOPS, seed)[2])
    try:
        their_manners, their_results, _ = observe(defined["program"], own, seed)
    except Exception as error:
        pytest.skip(f"PyTorch refuses it: {str(error)[:60]}")
    assert manners == their_manners
    torch.testing.assert_close(results, their_results)
