"""The views of a recording: `view` opens the terminal UI, and `export` writes pictures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pictures import export
    from .ui import view

__all__ = ["export", "view"]

# Loaded on first use, so that a command pays only for what it needs.
_HOMES = {"export": ".pictures", "view": ".ui"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
