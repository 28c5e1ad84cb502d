"""Scripts in processes of their own, under Python and under gradwalk."""

import subprocess
import sys
import textwrap
from pathlib import Path

# As the installed command starts: `-m` would put the current folder first for our own imports too.
GRADWALK = [sys.executable, str(Path(sys.executable).with_name("gradwalk"))]


def script(source, name="s.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(source), encoding="utf-8")
    return name


def run(*command, **options):
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200, **options)


def run_capped(*words, megabytes=300):
    """gradwalk, with so much memory to allocate and no more."""
    capped = f'ulimit -d {megabytes << 10} && OPENBLAS_NUM_THREADS=1 exec "$@"'
    return run("sh", "-c", capped, "sh", *GRADWALK, *map(str, words))


def as_python(name, *flags, **options):
    """Asserts that `record` prints and exits as Python does, and gives Python's outcome."""
    python = run(sys.executable, "-B", name, **options)
    ours = run(*GRADWALK, "record", name, *flags, **options)
    lines = ours.stderr.splitlines(keepends=True)
    stderr = "".join(line for line in lines if not line.startswith("gradwalk: "))
    assert stderr == python.stderr
    assert (ours.stdout, ours.returncode) == (python.stdout, python.returncode)
    return python
