"""The terminal UI. Textual is imported only when it opens."""

from .launch import require_terminal, view

__all__ = ["require_terminal", "view"]
