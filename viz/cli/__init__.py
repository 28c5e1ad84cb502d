"""The `gradwalk` command.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one that is
asked for is imported, and none imports torch. `record` runs its script in its own process, and the
others in a child.
"""

from .main import main

__all__ = ["main"]
