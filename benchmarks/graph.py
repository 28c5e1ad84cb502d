"""The CPU time of drawing and laying out a graph, in a short run and in a long one.

python benchmarks/graph.py
"""

import tempfile
import time
from pathlib import Path

from gradwalk.tracer import query
from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options
from gradwalk.tracer.recording import Recording
from gradwalk.viz.graph import draw
from gradwalk.viz.ui.canvas.layout import lay_out
from gradwalk.viz.ui.canvas.paint import Scene

REPEATS = 9
START = """
from functools import reduce
import torch
w, h = torch.tensor(0.9, requires_grad=True), torch.ones(())
"""
LOOP = START + "for x in torch.rand({}):\n    h = (h * w + x).tanh()\nh.backward()"
# `reduce` loops in C, so all its steps lie in one scope.
FLAT = START + "reduce(lambda h, _: (h * w + 1).tanh(), range({}), h).backward()"


def recorded(source: str) -> Recording:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "script.py")
        path.write_text(source)
        return record_script([str(path)], [], Options())


def milliseconds(recording: Recording, whole: bool) -> float:
    """Of the joint view. The first drawing builds the recording's indexes, so it is left out."""
    step = len(recording) // 5
    scope, times = 0 if whole else max(query.iteration_at(recording, step), 0), []
    for _ in range(1 + REPEATS):
        lay_out.cache_clear()
        start = time.process_time()
        Scene.of(draw(recording, scope, "joint", step=step))
        times.append(time.process_time() - start)
    return 1000 * min(times[1:])


def main() -> None:
    loops = [recorded(LOOP.format(length)) for length in (100, 100_000)]
    flats = [recorded(FLAT.format(length)) for length in (300, 30_000)]
    for name, (short, long), whole in (
        ("one iteration", loops, False),
        ("the whole run, its loop rolled", loops, True),
        ("a window on a flat scope", flats, True),
    ):
        few, many = milliseconds(short, whole), milliseconds(long, whole)
        print(
            f"{name}: {few:.1f} ms at {len(short):,} steps, "
            f"{many:.1f} ms at {len(long):,}: {many / few:.2f}x"
        )


if __name__ == "__main__":
    main()
