"""What verification adds to recording, and how long `diff` takes at two lengths of a run."""

import ctypes
import gc
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gradwalk.tracer.analysis.diff.compare import diff
from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options
from gradwalk.tracer.recording import Recording

TRAINING = """
import torch
from torch._higher_order_ops import scan
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
torch.manual_seed(0)
w = (torch.randn(32, 32) / 6).requires_grad_()
def step(h, x):
    h = torch.tanh(h @ w + x)
    return h, h.clone()
for _ in range({steps}):
    h, xs = torch.zeros(8, 32), torch.randn(20, 8, 32)
    {forward}
    h.sum().backward()
"""
LOOP = "for x in xs: h = {}"
VERIFIED = {
    "a custom Function": LOOP.format("Swish.apply(h @ w + x)"),
    "a scan": "h, _ = scan(step, h, xs)",
}
PR_SET_CHILD_SUBREAPER = 36


def cpu_time() -> float:
    """With that of the forks in which verification runs."""
    # They are grandchildren, whose time counts only if this process adopts and reaps them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(os.times()[:4])


def record(forward: str, steps: int, verify: bool = False) -> tuple[Recording, float]:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(TRAINING.format(forward=forward, steps=steps))
        gc.collect()
        start = cpu_time()
        recording = record_script([str(script)], [], Options(verify=verify))
        return recording, cpu_time() - start


def main() -> None:
    record(VERIFIED["a scan"], 1, verify=True)  # Imports are no part of any time.
    print("| Verifying | Training steps | verified ÷ unverified |\n|---|--:|--:|")
    for name, forward in VERIFIED.items():
        for steps in (20, 80):
            on, off = (min(record(forward, steps, v)[1] for _ in range(3)) for v in (True, False))
            print(f"| {name} | {steps} | {on / off:.2f} |", flush=True)
    print("\n| Steps | diff ÷ recording both | µs of diff for each step |\n|--:|--:|--:|")
    for steps in (40, 160):
        a, time_a = record(LOOP.format("torch.tanh(h @ w + x)"), steps)
        b, time_b = record(LOOP.format("torch.tanh(h.clone() @ w + x)"), steps)
        gc.collect()
        start = time.process_time()
        assert diff(a, b).parting is None
        taken = time.process_time() - start
        print(f"| {len(a):,} | {taken / (time_a + time_b):.2f} | {1e6 * taken / len(a):.0f} |")


if __name__ == "__main__":
    main()
