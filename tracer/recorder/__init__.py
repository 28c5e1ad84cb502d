"""Watches PyTorch run, and writes down what it did. `Options` alone does not import torch."""

from typing import TYPE_CHECKING, Any

from .options import Options, StopRun

if TYPE_CHECKING:
    from .recorder import Recorder

__all__ = ["Options", "Recorder", "StopRun"]


def __getattr__(name: str) -> Any:
    if name == "Recorder":
        from .recorder import Recorder

        return Recorder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
