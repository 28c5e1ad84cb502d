"""Gives the user's modules their probes as they are imported, and reports other imports."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..patches import override
from .ownership import Ownership
from .probes.instrument import NoProbes, compile_with_probes

Notice = Callable[[str], None]


def compile_users(source: bytes, filename: str, ownership: Ownership, notice: Notice) -> CodeType:
    ownership.compiled(filename, source)
    try:
        return compile_with_probes(source, filename)
    except NoProbes as reason:
        notice(f"{filename} {reason} for its loops and names to be recorded")
        return reason.plain


class Imports(threading.local):
    """Covers `import`, `runpy` and `spec_from_file_location`, and never touches `__pycache__`.

    `after` has what to call once a module of that name has run.
    """

    _running = 0
    """How many of the modules that are reported, or of gradwalk's own, this thread is importing."""

    def __init__(
        self, ownership: Ownership, notice: Notice, after: dict[str, Callable[[], None]]
    ) -> None:
        self._ownership, self._notice, self._after = ownership, notice, after
        self._due: list[Callable[[], None]] = []

    def install(self, undo: ExitStack) -> None:
        override(undo, SourceFileLoader, "get_code", _Instead("get_code", self._code_with_probes))
        override(undo, SourceFileLoader, "exec_module", _Instead("exec_module", self._reporting))

    def when_imported(self, *actions: Callable[[], None]) -> None:
        """Waits for gradwalk's own modules: `import gradwalk.core` imports torch half way through,
        and the recorder needs all of both."""
        self._due += actions
        while self._due and not self._running:
            self._due.pop(0)()

    def _code_with_probes(self, loader: SourceFileLoader, _original: Any) -> Any:
        # A subclass, such as a type checker's, rewrites the code in its own way. And the recorder
        # itself runs what torch imports, even if that counts as the user's.
        if type(loader) is not SourceFileLoader or self._running:
            return None
        if not self._ownership.is_users(loader.path):
            return None
        try:
            source = loader.get_data(loader.path)
            code = compile_users(source, loader.path, self._ownership, self._notice)
        except (OSError, SyntaxError, ValueError):
            return None
        return lambda _name=None: code

    def _reporting(self, loader: SourceFileLoader, original: Callable[..., None]) -> Any:
        report = self._after.get(loader.name)
        if not (report or loader.name.startswith("gradwalk.")):
            return None

        def exec_module(*module: ModuleType) -> None:
            self._running += 1
            try:
                original(*module)
            finally:
                self._running -= 1
            self.when_imported(*filter(None, [report]))

        return exec_module


class _Instead:
    """Chooses when a loader's method is looked up. Where `choose` gives nothing, as for a faulty
    module, Python's own method runs and no frame of ours is in its traceback."""

    def __init__(self, name: str, choose: Callable[[SourceFileLoader, Any], Any]) -> None:
        self._name, self._choose = name, choose

    def __get__(self, loader: SourceFileLoader | None, owner: type[SourceFileLoader]) -> Any:
        original = getattr(super(SourceFileLoader, loader or owner), self._name)
        return (loader and self._choose(loader, original)) or original
