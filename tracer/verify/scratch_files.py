"""In the sandbox, files that Python writes go to memory, so that code which logs can still run."""

import builtins
import io
import os
import tempfile
from contextlib import ExitStack
from typing import Any

import torch

from ..patches import Patch

_written: dict[str, bytes] = {}
_open, _save = io.open, torch.save


def install(writable: str | None) -> None:
    """Files in the folder `writable` are real."""

    def open_(file: Any, *args: Any, **kwargs: Any) -> Any:
        is_real = writable and str(file).startswith(writable + os.sep)
        return (_open if is_real else _open_in_memory)(file, *args, **kwargs)

    builtins.open = io.open = open_
    Patch.SAVE.set(ExitStack(), _save_through_python)
    # Looking for the temporary folder, as importing Inductor does, would try to write to it.
    tempfile.tempdir = tempfile.tempdir or "/tmp"


class _ScratchFile(io.BytesIO):
    def __init__(self, path: str, mode: str) -> None:
        super().__init__(b"" if "w" in mode else _written.get(path, b""))
        self.seek(0, os.SEEK_END if "a" in mode else os.SEEK_SET)
        self.name = path

    def close(self) -> None:
        if not self.closed:
            _written[self.name] = self.getvalue()
        super().close()


def _open_in_memory(
    file: Any, mode: str = "r", buffering: int = -1, *args: Any, **kwargs: Any
) -> Any:
    path = None if isinstance(file, int) else os.path.abspath(os.fsdecode(file))
    if path is None or (mode.count("r") and path not in _written):
        return _open(file, mode, buffering, *args, **kwargs)
    scratch = _ScratchFile(path, mode)
    return scratch if "b" in mode else io.TextIOWrapper(scratch, *args, **kwargs)


def _save_through_python(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(f, str | os.PathLike):
        return _save(obj, f, *args, **kwargs)
    with _open_in_memory(f, "wb") as file:
        _save(obj, file, *args, **kwargs)
