"""The CPU time of opening a recording of a million steps, against that of `import torch`.

python benchmarks/open_file.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options

TRAINING = """
import torch
weight = torch.full((2,), 0.5, requires_grad=True)
for _ in range(1700):
    state = torch.zeros(2)
    for _ in range(100):
        state = torch.tanh(state * weight)
    state.sum().backward()
"""


def cpu_seconds(code: str) -> float:
    """The least of three, each in a new process. Imports count; Python's start does not."""
    timed = f"import time; start = time.process_time(); {code}; print(time.process_time() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(3))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script, file = Path(folder, "train.py"), Path(folder, "run.gradwalk")
        script.write_text(TRAINING)
        recording = record_script([str(script)], [], Options(memory=4 << 30))
        recording.save(file)
        print(f"{len(recording):,} steps, {file.stat().st_size / len(recording):.0f} bytes a step")
        opening = cpu_seconds(f"from gradwalk.tracer import load; load({str(file)!r})")
        print(f"opening takes {opening / cpu_seconds('import torch'):.2f}× `import torch`")


if __name__ == "__main__":
    main()
