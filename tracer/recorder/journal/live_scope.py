"""A scope while the script runs."""

from typing import Any

from ...store import NONE


class LiveScope:
    """A scope that is open, or that an autograd node remembers. It gets a row with its first step,
    so a Python loop that touches no tensor leaves no trace."""

    __slots__ = (
        "detail", "flags", "forward", "index", "inflow", "kind", "name", "origin", "original",
        "parent", "row", "site", "stack",
    )  # fmt: skip

    def __init__(
        self, kind: int, name: int = NONE, stack: int = NONE, index: int = NONE, detail: int = NONE
    ) -> None:
        self.kind, self.name, self.stack, self.index, self.detail = kind, name, stack, index, detail
        self.parent: LiveScope | None = None
        self.row = self.original = self.origin = NONE
        self.flags = 0
        self.forward: LiveScope | None = None
        """For a scope of a backward pass, the forward scope that it stands for or lies in."""
        self.inflow: Any = None
        """For an iteration of a Python loop, its `Inflow`."""
        self.site: Any = None
        """For an iteration, its loop's `Site`."""

    def again(self) -> "LiveScope":
        """Another visit to the same scope."""
        scope = LiveScope(self.kind, self.name, self.stack, self.index, self.detail)
        scope.original, scope.inflow, scope.site = self.original, self.inflow, self.site
        return scope

    def lineage(self) -> "list[LiveScope]":
        """This scope and its ancestors, innermost first."""
        scopes, scope = [], self
        while scope is not None:
            scopes.append(scope)
            scope = scope.parent
        return scopes
