"""Runs in each new interpreter that `multiprocessing` starts, and reports a backward pass there.

It imports neither gradwalk nor torch, which may have to wait for the script's own variables.
"""

import sys
from typing import Any


def sign(slate: Any, place: str) -> None:
    """The first place stays."""
    if slate[:1] == b"\0":
        text = place.encode(errors="replace")[: len(slate)]
        slate[: len(text)] = text


class _AutogradWatch:
    """A finder that finds nothing. It is asked at each import, and so sees autograd arrive."""

    def __init__(self, slate: Any) -> None:
        self._slate, self._engine = slate, None

    def find_spec(self, *_args: object) -> None:
        autograd: Any = sys.modules.get("torch.autograd")
        if not self._engine and hasattr(autograd, "_engine_run_backward"):
            self._engine, autograd._engine_run_backward = autograd._engine_run_backward, self._run

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        assert self._engine
        sign(self._slate, "in a child process")
        return self._engine(*args, **kwargs)


if "SLATE" in globals():
    sys.meta_path.insert(0, watch := _AutogradWatch(globals()["SLATE"]))
    watch.find_spec()  # A fork server may have imported torch already.
