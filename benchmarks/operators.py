"""A tanh RNN, forward and backward, as `scan` and as `while_loop`: CPU time over the plain loop's.

python benchmarks/operators.py [--steps 2000] [--rounds 5] [--no-pytorch]
"""

import argparse
import gc
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradwalk import core

BATCH, HIDDEN = 16, 64
torch.set_num_threads(1)
torch.manual_seed(0)
U, W = ((torch.randn(HIDDEN, HIDDEN) / HIDDEN**0.5).requires_grad_() for _ in range(2))


def cell(h: Tensor, x: Tensor) -> Tensor:
    return torch.tanh(x @ U + h @ W)


def as_scan(ops: Any, h: Tensor, xs: Tensor) -> Tensor:
    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = cell(h, x)
        return h, h.clone()  # PyTorch's scan refuses one tensor twice

    return ops.scan(step, h, xs)[1]


def as_while_loop(ops: Any, h: Tensor, xs: Tensor) -> Tensor:
    def step(i: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        # PyTorch's while_loop refuses xs[i].
        x = xs.index_select(0, i.reshape(1))[0] if ops is torch._higher_order_ops else xs[i]
        return i + 1, cell(h, x)

    steps = len(xs)
    return ops.while_loop(lambda i, h: i < steps, step, (torch.tensor(0), h))[1]


def plain_scan(step: Callable[..., Any], h: Tensor, xs: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return h, torch.stack(ys)


def plain_while_loop(test: Callable[..., Any], step: Callable[..., Any], carries: Any) -> Any:
    while test(*carries):
        carries = step(*carries)
    return carries


LOOPS = {"scan": as_scan, "while_loop": as_while_loop}


def inputs(steps: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(BATCH, HIDDEN, requires_grad=True), torch.randn(steps, BATCH, HIDDEN)


def build(loop: str, route: str, args: tuple[Tensor, Tensor]) -> Callable[..., Tensor]:
    plain = SimpleNamespace(scan=plain_scan, while_loop=plain_while_loop)
    ops = {"plain": plain, "pytorch": torch._higher_order_ops}.get(route, core)
    function = partial(LOOPS[loop], ops)
    return core.trace(function, *args) if route == "traced" else function


def seconds(function: Callable[..., Tensor], args: tuple[Tensor, Tensor]) -> float:
    gc.collect()
    start = time.process_time()
    function(*args).sum().backward()
    return time.process_time() - start


def best(loop: str, routes: list[str], steps: int, rounds: int) -> dict[str, float]:
    """The routes take turns, so that a busy machine slows them alike."""
    args = inputs(steps)
    functions = {route: build(loop, route, args) for route in routes}
    times = [[seconds(function, args) for function in functions.values()] for _ in range(rounds)]
    return dict(zip(routes, map(min, zip(*times, strict=True)), strict=True))


def first_call(loop: str, route: str, steps: int) -> float:
    """In a new process. It includes tracing."""
    command = [sys.executable, __file__, "--steps", str(steps), "--first", loop, route]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    # A vanishing gradient would spend the time on denormal numbers, in every route alike.
    torch.set_flush_denormal(True)
    if options.first:
        loop, route = options.first
        print(seconds(lambda *args: build(loop, route, args)(*args), inputs(options.steps)))
        return
    ours = ["traced", "direct"]
    for loop in LOOPS:
        routes = ["plain", *ours, *([] if options.no_pytorch else ["pytorch"])]
        short = best(loop, routes, options.steps, options.rounds)
        print(f"{loop}, {options.steps} steps; the plain loop takes {short['plain']:.3f} s")
        for route in routes[1:]:
            print(f"  {route:8} {short[route] / short['plain']:5.2f}× the plain loop")
        long = best(loop, ["plain", *ours], 10 * options.steps, 2)
        for route in long:
            print(f"  {route:8} {long[route] / short[route]:5.1f}× the time for 10× the steps")
        if not options.no_pytorch:
            theirs = first_call(loop, "pytorch", options.steps)
            for route in ours:
                ratio = first_call(loop, route, options.steps) / theirs
                print(f"  {route:8} {ratio:5.2f}× PyTorch's first call of {theirs:.1f} s")


if __name__ == "__main__":
    main()
