"""Runs Graphviz in a child process, with a time limit."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_PAINT_SECONDS = 60


class RenderError(Exception):
    """Graphviz gave no picture. The message says why."""


class TooSlow(RenderError):
    pass


class Renderer:
    """The system's `dot` if it can write `format`, or else the one that pygraphviz bundles."""

    def __init__(self, format: str, seconds: float) -> None:
        self.format = format
        self._seconds = seconds
        self._dot = shutil.which("dot")
        try:
            self._probe()
        except RenderError:
            if self._dot is None:
                raise
            self._dot = None
            self._probe()

    def lay_out(self, source: str) -> str:
        """The positions that `dot` gives to a graph, in Graphviz's JSON."""
        return self._run("dot", "json0", [source], self._seconds)[0].decode()

    def paint(self, sources: Sequence[str]) -> list[bytes]:
        """Pictures of graphs that already hold their positions. One process serves them all."""
        return self._run("nop2", self.format, sources, _PAINT_SECONDS * len(sources))

    def _probe(self) -> None:
        self._run("nop2", self.format, ['digraph { a [pos="0,0"] }'], _PAINT_SECONDS)

    def _run(self, engine: str, format: str, sources: Sequence[str], seconds: float) -> list[bytes]:
        with tempfile.TemporaryDirectory(prefix="gradwalk-") as folder:
            files = [f"{index}.gv" for index in range(len(sources))]
            for file, source in zip(files, sources, strict=True):
                Path(folder, file).write_text(source, encoding="utf-8")
            try:
                child = subprocess.run(
                    [*self._command(engine, format), *files],
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=seconds,
                )
                if child.returncode != 0:
                    lines = child.stderr.decode(errors="replace").strip().splitlines()
                    raise RenderError(lines[-1] if lines else f"status {child.returncode}")
                return [Path(folder, f"{file}.{format}").read_bytes() for file in files]
            except subprocess.TimeoutExpired:
                raise TooSlow(f"Graphviz was stopped after {seconds:g} s") from None
            except OSError as error:
                raise RenderError(str(error)) from None

    def _command(self, engine: str, format: str) -> list[str]:
        if self._dot:
            return [str(Path(self._dot).absolute()), f"-K{engine}", f"-T{format}", "-O"]
        # -P keeps this folder's modules from shadowing the standard library's.
        return [sys.executable, "-P", str(Path(__file__).with_name("bundled.py")), engine, format]
