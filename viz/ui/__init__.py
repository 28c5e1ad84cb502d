"""The terminal UI. Textual is imported only when it opens."""

from .launch import NoTerminalError, require_terminal, view

__all__ = ["NoTerminalError", "require_terminal", "view"]
