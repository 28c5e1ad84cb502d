"""Recordings for tests."""

import json
import tempfile
import textwrap
from functools import cache
from pathlib import Path

CASES = Path(__file__).parent.parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


def record_file(path, **options):
    from gradwalk.tracer.launch import record_script
    from gradwalk.tracer.recorder import Options

    return record_script([str(path)], [], Options(**options))


@cache
def record_case(name, **options):
    return record_file(CASES / f"{name}.py", **options)


def record_source(source, **options):
    """Records a script whose line 1 is the first line of `source` that is not empty."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "script.py")
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return record_file(path, **options)
