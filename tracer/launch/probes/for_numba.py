"""Numba compiles a function's bytecode, and would refuse its probes."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .instrument import warned_already
from .syntax import has_probes

READER = "numba.core.bytecode"
"""Its `get_code_object` is handed every function that Numba compiles."""


def take_probes_out_for_numba(source: Callable[[str], bytes | None]) -> None:
    """A function that Numba is given gets its code as it was written, for good: it may be compiled
    after the recording, or be pickled and compiled in another process."""
    reader: Any = sys.modules[READER]
    get_code_object = reader.get_code_object

    def get_plain_code(function: Any) -> Any:
        if type(function) is FunctionType and has_probes(code := function.__code__):
            function.__code__ = _as_written(code, source(code.co_filename))
        return get_code_object(function)

    reader.get_code_object = get_plain_code


def _as_written(code: CodeType, source: bytes | None) -> CodeType:
    if source is None:
        return code
    with warned_already(code.co_filename):
        module = compile(source, code.co_filename, "exec", dont_inherit=True)
    name, positions = (code.co_qualname, code.co_firstlineno), set(code.co_positions())
    namesakes = (c for c in _nested(module) if (c.co_qualname, c.co_firstlineno) == name)
    # Several lambdas can share a line.
    return max(namesakes, key=lambda c: len(positions.intersection(c.co_positions())), default=code)


def _nested(module: CodeType) -> Iterator[CodeType]:
    pending = [module]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
