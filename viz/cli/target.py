"""TARGET and the recording flags, which all commands share, and the Recording that they mean."""

import argparse
import atexit
import errno
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from ...tracer.recorder.options import Options
from ...tracer.recording import Recording
from ...tracer.recording.file import SUFFIX, is_recording_file, load
from .console import UsageError, escape_unprintable, say

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_SMALLEST_MEMORY = 1 << 16


def add_target(parser: argparse.ArgumentParser) -> None:
    """Adds TARGET, -m and the recording flags. Read them with `open_target`."""
    parser.add_argument(
        "target", nargs="?", metavar="TARGET", help=f"a script, or a saved {SUFFIX} file"
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m")
    add_recording_flags(parser)


def add_recording_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("recording a script", "Its own arguments follow --.")
    flags.add_argument(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="the most that the recording may hold, such as 500M or 4G (default: 1G)",
    )
    flags.add_argument(
        "--passes",
        type=_passes,
        metavar="A:B",
        help="record only training steps A to B-1, counted from 0; also A:, :B or A",
    )
    flags.add_argument(
        "--stop-on",
        choices=["nonfinite"],
        help="stop the script once a NaN or inf reaches a loss or a gradient",
    )
    flags.add_argument(
        "--residuals",
        choices=["save", "recompute"],
        help="how a control-flow operator's backward gets its forward values (default: save)",
    )
    flags.add_argument(
        "--include",
        action="append",
        metavar="PACKAGE",
        help="treat an installed package as your own code, with its loops and names; repeatable",
    )
    flags.add_argument(
        "--verify",
        action=argparse.BooleanOptionalAction,
        help="test custom backwards and PyTorch's control-flow operators (default: only in check)",
    )


def options_of(args: argparse.Namespace, verify: bool = False) -> Options:
    """What the flags ask for. `verify` holds where neither --verify nor --no-verify is given."""
    return replace(Options(verify=verify), **_flags_given(args))


def open_target(args: argparse.Namespace, verify: bool = False) -> Recording:
    """Loads TARGET, or runs it in this process; the run's notices go to stderr."""
    return open_words(target_of(args), args, verify)


def open_words(
    target: list[str], args: argparse.Namespace, verify: bool = False, apart: bool = False
) -> Recording:
    """As `open_target`, for `[path]` or `["-m", module]`.

    With `apart` a script runs in a child process, so that two runs cannot affect each other.
    """
    if is_saved(target):
        ignored = [f"--{name.replace('_', '-')}" for name in _flags_given(args)]
        ignored += ["the arguments after --"] if args.script_arguments else []
        recording = load(target[0])
        if ignored:
            say(f"{target[0]} is already recorded: ignoring {', '.join(ignored)}")
    elif apart:
        recording = record_apart(target, args.script_arguments, options_of(args, verify))
    else:
        recording = record_here(target, args.script_arguments, options_of(args, verify))
        require_operators(recording)
    if args.owns_process:
        escape_unprintable()
    return recording


def target_of(args: argparse.Namespace) -> list[str]:
    """What would follow `python`: `[path]` or `["-m", module]`."""
    if args.module is not None and args.target is not None:
        raise UsageError(
            f"{args.target} follows -m {args.module}; a module's arguments go after --"
        )
    if args.module is not None:
        return ["-m", args.module]
    if args.target is None:
        raise UsageError(f"name a TARGET: a script, -m MODULE or a {SUFFIX} file")
    return [args.target]


def is_saved(target: list[str]) -> bool:
    return len(target) == 1 and is_recording_file(target[0])


def record_here(
    target: list[str], arguments: list[str], options: Options, restore: bool = True
) -> Recording:
    if len(target) == 1 and not os.path.exists(target[0]):
        # Said at once, not after importing torch.
        raise UsageError(f"cannot read {target[0]}: {os.strerror(errno.ENOENT)}")
    if target[0].endswith(".ipynb"):
        raise UsageError(
            f"{target[0]} is a notebook: use `with gradwalk.tracer.record():` in a cell"
        )
    from ...tracer.launch import LaunchError, record_script

    try:
        recording = record_script(target, arguments, options, say, progress=True, restore=restore)
    except LaunchError as error:
        raise UsageError(str(error)) from None
    if options.passes and not len(recording.tables.training_steps):
        say(f"the run ended before training step {options.passes[0]}, where --passes begins")
    if recording.run.ending.kind == "stopped":
        say(f"stopped: {recording.run.ending.message}")
    return recording


def record_apart(
    target: list[str],
    arguments: list[str],
    options: Options,
    directory: str | None = None,
    quiet: bool = False,
) -> Recording:
    """Records in a child process. `quiet` keeps it off the terminal, for the UI's sake."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file, log = Path(folder, f"run{SUFFIX}"), Path(folder, "log")
        command = [sys.executable, "-P", "-m", __package__, "record", *target, "-o", str(file)]
        command += ["--quiet", *flags_for(options), "--", *arguments]
        with log.open("wb") as output:
            streams = _off_terminal(output) if quiet else {}
            status = _wait_for(subprocess.Popen(command, cwd=directory, **streams))
        if not file.exists():
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = last_line.removeprefix("gradwalk: ") or f"exit status {status}"
            raise UsageError(f"{' '.join(target)} left no recording: {cause}")
        recording = load(file)
    require_operators(recording)
    return recording


def require_operators(recording: Recording) -> None:
    """Refuses a run that has nothing to show. One that raised has its failure to show."""
    if len(recording) == 0 and recording.run.ending.kind != "raised":
        raise UsageError(nothing_recorded(recording))


def nothing_recorded(recording: Recording) -> str:
    return (
        f"{' '.join(recording.run.target)} ran no tensor operation, so there is nothing to show "
        "(other threads and child processes are not recorded)"
    )


def _wait_for(child: subprocess.Popen[Any]) -> int:
    """The child ends with this process, even if the user quits while a thread waits for it."""
    atexit.register(child.kill)
    with child:
        status = child.wait()
    atexit.unregister(child.kill)
    return status


def _off_terminal(output: IO[bytes]) -> dict[str, Any]:
    return {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": output}


def _flags_given(args: argparse.Namespace) -> dict[str, Any]:
    names = ("memory", "passes", "stop_on", "residuals", "include", "verify")
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "include" in given:
        given["include"] = tuple(name for names in args.include for name in names.split(","))
    return given


def flags_for(options: Options) -> list[str]:
    flags = [f"--memory={options.memory}", f"--residuals={options.residuals}"]
    flags += [f"--include={package}" for package in options.include]
    if options.passes:
        first, stop = options.passes
        flags.append(f"--passes={first}:{'' if stop is None else stop}")
    if options.stop_on:
        flags.append(f"--stop-on={options.stop_on}")
    return [*flags, "--verify"] if options.verify else flags


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 4G")
    size = int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if size < _SMALLEST_MEMORY:
        raise argparse.ArgumentTypeError(f"{text} is under 64K; give a unit, as in 500M or 4G")
    return size


def _passes(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(\d*):(\d*)|(\d+)", text, re.ASCII)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range such as 100:110, 100: or :10")
    if match[3]:
        return int(match[3]), int(match[3]) + 1
    first, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and stop <= first:
        raise argparse.ArgumentTypeError(f"{text} is empty: A:B means steps A to B-1")
    return first, stop
