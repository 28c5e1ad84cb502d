"""Finds and compiles what follows `python`: a script, a folder or a module."""

import codecs
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader

from ..store import Run
from .errors import LaunchError
from .importing import Notice, compile_users
from .ownership import Ownership
from .process import become_main

# What `python -m` itself calls. Unlike `run_module`, it runs the code in the real `__main__`.
_run_module_as_main = vars(runpy)["_run_module_as_main"]
_CODING = re.compile(r"\s*#.*coding[:=]")
_LARGEST_SCRIPT = 16 << 20


def prepare(run: Run, ownership: Ownership, notice: Notice) -> Callable[[], object]:
    """Sets up `__main__`, `sys.argv` and `sys.path`, and returns what runs the target."""
    safe = sys.flags.safe_path
    sys.orig_argv = [sys.executable, *run.target, *run.arguments]
    if len(run.target) == 2:
        become_main(["-m", *run.arguments], None if safe else run.directory)
        ownership.include(run.target[1].partition(".")[0])
        return partial(_run_module_as_main, run.target[1])
    path = run.target[0]
    filename = os.path.join(run.directory, path)
    if os.path.isdir(path):
        if not os.path.isfile(os.path.join(path, "__main__.py")):
            raise LaunchError(f"{path} is a folder, and has no __main__.py")
        become_main([path, *run.arguments], filename)
        return partial(_run_module_as_main, "__main__", False)
    try:
        with open(path, "rb") as file:
            source = file.read(_LARGEST_SCRIPT + 1)
        if len(source) > _LARGEST_SCRIPT:
            raise LaunchError(
                f"{path} is no recording, and is over {_LARGEST_SCRIPT >> 20} MiB, "
                "the limit for a script"
            )
        code = compile_users(source, filename, ownership, notice)
        _require_declared_encoding(source)
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise LaunchError(_syntax_problem(path, error)) from None
    folder = os.path.dirname(os.path.realpath(path))
    main = become_main([path, *run.arguments], None if safe else folder)
    loader = SourceFileLoader("__main__", filename)
    vars(main).update(__loader__=loader, __file__=filename, __cached__=None)
    ownership.owns(filename)
    return partial(exec, code, vars(main))


def _require_declared_encoding(source: bytes) -> None:
    """Python lets a module's comments hold any bytes, but not a script's."""
    first_lines = source.decode(errors="replace").split("\n", 2)[:2]
    if not (source.startswith(codecs.BOM_UTF8) or any(map(_CODING.match, first_lines))):
        source.decode()


def refuse_if_never_started(error: BaseException, run: Run) -> None:
    """`runpy` finds and compiles a module only once its parent packages have run."""
    cause = error.__context__
    if isinstance(error, SystemExit) and type(cause).__module__ == "runpy":
        raise LaunchError(str(cause)) from None
    if isinstance(error, SyntaxError):
        names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if "<module>" not in names:
            raise LaunchError(_syntax_problem(error.filename or run.target[-1], error)) from None


def _syntax_problem(path: str, error: Exception) -> str:
    if not isinstance(error, SyntaxError) or not error.lineno:
        return f"{path} is not a Python script: {getattr(error, 'msg', error)}"
    return f"{path}, line {error.lineno}: {type(error).__name__}: {error.msg}"
