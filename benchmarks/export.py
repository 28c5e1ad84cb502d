"""The CPU time of one picture, in a loop of 20 iterations and in one of 2,000.

python benchmarks/export.py
"""

import os
import tempfile

import torch

from gradwalk.core import scan
from gradwalk.tracer import record
from gradwalk.tracer.recording import Recording
from gradwalk.viz import export

PICTURES = 20
REPEATS = 5


def gru(length: int) -> Recording:
    torch.manual_seed(0)
    cell, inputs = torch.nn.GRUCell(16, 16), torch.randn(length, 4, 16)
    with record() as recording:
        state, _ = scan(lambda h, x: (cell(x, h), []), torch.zeros(4, 16), inputs)
        state.sum().backward()
    # The analysis is linear in the run, and is done once for all views of it.
    recording.findings()
    return recording


def cpu_seconds(recording: Recording, **choice: object) -> tuple[float, int]:
    """Of one export, Graphviz's processes included; and how many files it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        before = sum(os.times()[:4])
        files = export(recording, folder, **choice).files
        return sum(os.times()[:4]) - before, len(files)


def main() -> None:
    recordings = {length: gru(length) for length in (20, 2000)}
    times: dict[int, list[float]] = {length: [] for length in recordings}
    for _ in range(REPEATS):
        for length, recording in recordings.items():
            spread = range(0, length, length // PICTURES)
            seconds, files = cpu_seconds(recording, views=["backward"], iterations=spread)
            times[length].append(seconds / files)
    for length, recording in recordings.items():
        seconds, files = cpu_seconds(recording)
        print(
            f"{length:5} iterations: {min(times[length]) * 1000:.0f} ms a backward picture; "
            f"the default export writes {files} files in {seconds:.1f} s"
        )
    print(f"ratio: {min(times[2000]) / min(times[20]):.2f}")


if __name__ == "__main__":
    main()
