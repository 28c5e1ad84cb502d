"""The CPU time of `recording.find`, in a run of ten thousand steps and in one of a million.

python benchmarks/find.py
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from gradwalk.tracer import Recording
from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options

TRAINING = """
import torch
cell = torch.nn.Linear(2, 2)
for _ in range({}):
    h = torch.zeros(2)
    for _ in range(50):
        h = torch.tanh(cell(h))
    h.sum().backward()
"""
QUESTIONS: list[dict[str, Any]] = [
    {"name": "h", "iteration": 3},
    {"name": "h", "iteration": -1, "training_step": 2},
    {"name": "cell", "training_step": 2},
    {"name": "cell.weight", "training_step": 2},
    {"op": "tanh", "line": 7},
]


def recorded(training_steps: int) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(TRAINING.format(training_steps))
        return record_script([str(script)], [], Options(memory=4 << 30))


def seconds(recording: Recording, question: dict[str, Any]) -> float:
    start = time.process_time()
    assert recording.find(**question).grad_norm is not None
    return time.process_time() - start


def main() -> None:
    short, long = recorded(12), recorded(1200)
    print(f"{len(long):,} steps over {len(short):,}")
    for question in QUESTIONS:
        _, first = seconds(short, question), seconds(long, question)
        few, many = (min(seconds(run, question) for _ in range(200)) for run in (short, long))
        print(f"{question}: {many / few:.2f}× of {few * 1e6:.0f} µs; the first took {first:.2f} s")


if __name__ == "__main__":
    main()
