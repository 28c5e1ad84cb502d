"""Runs a script as Python would, and records it."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.machinery import SourceFileLoader

from ..recorder.options import Options
from ..recording import Recording, Run
from ..signals import signals_held, signals_raised
from .ending import describe, print_as_python, remove_our_frames
from .errors import LaunchError
from .importing import Notice, compile_users
from .ownership import Ownership
from .process import become_main, state_restored
from .session import Session
from .stepping import stepped_over
from .syntax import PROBES

# What `python -m` itself calls. Unlike `run_module`, it runs the code in the real `__main__`.
_run_module_as_main = vars(runpy)["_run_module_as_main"]


def record_script(
    target: Sequence[str],
    arguments: Sequence[str],
    options: Options,
    on_notice: Notice | None = None,
    progress: bool = False,
    restore: bool = True,
) -> Recording:
    """Records `python *target *arguments`; `target` is `[path]` or `["-m", module]`.

    However the script ends, `run.ending` says so. Only one that cannot start raises, `LaunchError`.
    Without `restore` the process stays the script's, for its threads and exit handlers.
    """
    run = Run(list(target), list(arguments), os.getcwd())
    callers = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    ownership = Ownership(run, disown=callers)
    session, process = Session(run, options, ownership, on_notice), os.getpid()
    with ExitStack() as stack:
        if restore:
            stack.enter_context(state_restored(ownership.is_users))
        start = _prepare(run, ownership, session.recorder.notice)
        for package in options.include:
            ownership.include(package)
        early = any(_has_no_probes(package) for package in options.include)
        if progress:
            stack.enter_context(session.progress.showing())
        stack.enter_context(session.tee.attached())
        error = _run(start, session, ownership.is_included if early else None)
        stack.enter_context(signals_held())
        if os.getpid() != process:
            # The script forked, and this is the child: it ends as it would have.
            raise error or SystemExit
        if error is not None:
            _refuse_if_never_started(error, run)
            remove_our_frames(error)
            describe(error, run.ending)
            print_as_python(error)
        return session.recorder.finish()


def _has_no_probes(package: str) -> bool:
    """As a part of torch, which is imported before the script starts."""
    return package in sys.modules and PROBES not in vars(sys.modules[package])


def _run(
    start: Callable[[], object], session: Session, watched: Callable[[str], bool] | None
) -> BaseException | None:
    try:
        with signals_raised(fatal=True), stepped_over(), session.recording(watched):
            start()
    except BaseException as error:
        return error
    return None


def _prepare(run: Run, ownership: Ownership, notice: Notice) -> Callable[[], object]:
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
            source = file.read()
        code = compile_users(source, filename, ownership, notice)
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


def _refuse_if_never_started(error: BaseException, run: Run) -> None:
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
