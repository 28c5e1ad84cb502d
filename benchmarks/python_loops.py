"""What recording costs code that runs no tensor operation, as a ratio of CPU time.

python benchmarks/python_loops.py
"""

import contextlib
import io
import runpy
import tempfile
import time
from pathlib import Path

from gradwalk.tracer import record
from gradwalk.tracer.launch import record_script
from gradwalk.tracer.recorder import Options

WORK = {
    "arithmetic loop": """
    total = 0
    for i in range(1_000_000):
        total += i * i % 7
""",
    "word count": """
    counts = {}
    for line in ["The quick brown fox jumps over the lazy dog"] * 50_000:
        for word in line.lower().split():
            counts[word] = counts.get(word, 0) + 1
""",
    "comprehension": """
    codes = {c: i for i, c in enumerate("abcdefgh")}
    encoded = [codes[c] for c in "abcdefgh" * 250_000]
""",
    "generator": """
    sum(n * n for n in range(500_000))
""",
    "function calls": """
    def fib(n):
        return n if n < 2 else fib(n - 1) + fib(n - 2)
    fib(28)
""",
}
TIMED = """
import time
def work():{}
def timed():
    start = time.process_time()
    work()
    return time.process_time() - start
if __name__ == "__main__":
    print(min(timed() for _ in range(3)))
"""


def main() -> None:
    print(f"{'':18}{'script':>8}{'with record()':>15}")
    for name, body in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "work.py")
            path.write_text(TIMED.format(body))
            timed = runpy.run_path(str(path))["timed"]
            plain = min(timed() for _ in range(3))
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                record_script([str(path)], [], Options())
            with record():
                start = time.process_time()
                timed()
                block = time.process_time() - start
        print(f"{name:18}{float(printed.getvalue()) / plain:7.1f}×{block / plain:14.0f}×")


if __name__ == "__main__":
    main()
