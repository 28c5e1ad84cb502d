"""Records a run of PyTorch code, and opens saved recordings. Only `record` imports torch."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Literal

from .recording import Recording
from .recording.file import RecordingFileError, load

__all__ = ["Recording", "RecordingFileError", "load", "record"]


def record(
    *,
    memory: int = 1 << 30,
    passes: tuple[int, int | None] | None = None,
    stop_on: Literal["nonfinite"] | None = None,
    residuals: Literal["save", "recompute"] = "save",
    include: str | Iterable[str] = (),
    verify: bool = False,
) -> AbstractContextManager[Recording]:
    """`with record() as recording:` records its body. The options are those of `gradwalk record`.

    The recording can be read once the block has ended, also if an exception ended it.
    """
    from .launch.block import record_block
    from .recorder.options import Options

    packages = (include,) if isinstance(include, str) else tuple(include)
    return record_block(Options(memory, passes, stop_on, residuals, packages, verify))
