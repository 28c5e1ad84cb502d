"""Gives the user's modules their probes as they are imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from .instrument import TooDeep, compile_with_probes
from .ownership import Ownership

Notice = Callable[[str], None]


def compile_users(source: bytes, filename: str, ownership: Ownership, notice: Notice) -> CodeType:
    ownership.compiled(filename, source)
    try:
        return compile_with_probes(source, filename)
    except TooDeep:
        notice(f"{filename} nests too deeply for its loops and names to be recorded")
        return compile(source, filename, "exec", dont_inherit=True)


@contextmanager
def instrumenting_imports(ownership: Ownership, notice: Notice) -> Iterator[None]:
    """Covers `import`, `runpy` and `spec_from_file_location`, and never touches `__pycache__`."""
    SourceFileLoader.get_code = _GetCode(ownership, notice)  # pyright: ignore[reportAttributeAccessIssue]
    try:
        yield
    finally:
        del SourceFileLoader.get_code


class _GetCode:
    """Compiles when the method is looked up, so that a faulty module is left to Python's own
    method and no frame of ours is in its traceback."""

    def __init__(self, ownership: Ownership, notice: Notice) -> None:
        self._ownership, self._notice = ownership, notice

    def __get__(self, loader: SourceFileLoader | None, owner: type[SourceFileLoader]) -> Any:
        # A subclass, such as a type checker's, rewrites the code in its own way.
        if loader and owner is SourceFileLoader and self._ownership.is_users(loader.path):
            try:
                source = loader.get_data(loader.path)
                code = compile_users(source, loader.path, self._ownership, self._notice)
                return lambda _name=None: code
            except (OSError, SyntaxError, ValueError):
                pass
        return super(SourceFileLoader, loader or owner).get_code
