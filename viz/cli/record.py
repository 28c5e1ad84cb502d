"""`gradwalk record`: runs a script as Python would, and saves the recording."""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ...tracer.recording import Recording
from ...tracer.recording.file import SUFFIX, is_recording_file, load
from ...tracer.signals import signals_held
from ..text import byte_size, count
from .console import UsageError, say
from .target import add_target, is_saved, nothing_recorded, options_of, record_here, target_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"where to save (default: the script's name with {SUFFIX}); "
        "under torchrun, each rank adds .rankN to the name",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="do not say what was saved")


def run(args: argparse.Namespace) -> int:
    target = target_of(args)
    shown = _for_this_rank(Path(args.output or _default_name(target)))
    # The script may change directory.
    path = shown.absolute()
    _require_writable(path, shown)
    if is_saved(target):
        recording = load(target[0])
    else:
        recording = record_here(
            target, args.script_arguments, options_of(args), not args.owns_process
        )
    with signals_held():
        _save(recording, path, shown)
        if len(recording) == 0:
            say(nothing_recorded(recording))
        if not args.quiet:
            size = byte_size(path.stat().st_size)
            say(f"saved {count(len(recording), 'step')} to {shown} ({size})")
    if is_saved(target):
        return 0
    if args.owns_process and recording.run.ending.kind == "interrupted":
        _die_of(recording.run.ending.exit_code - 128)
    return recording.run.ending.exit_code


def _default_name(target: list[str]) -> str:
    return (target[1] if len(target) == 2 else Path(target[0]).absolute().stem) + SUFFIX


def _for_this_rank(path: Path) -> Path:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    if not rank.isdigit() or size == "1" or path.is_dir():
        return path
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def _require_writable(path: Path, shown: Path) -> None:
    """Finds out now, not after an hour's run."""
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {shown}: it is a folder; -o names a file")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {shown}: it is not an ordinary file")
        if path.exists() and path.stat().st_size and not is_recording_file(path):
            raise UsageError(f"will not overwrite {shown}: it is not a recording")
        if not path.parent.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {shown}: {error.strerror}") from None


def _save(recording: Recording, path: Path, shown: Path) -> None:
    try:
        recording.save(path)
    except OSError as error:
        problem = f"cannot write {shown}: {error.strerror}"
        with suppress(OSError):
            spare = Path(tempfile.mkdtemp(prefix="gradwalk-"), path.name)
            recording.save(spare)
            problem += f"; the recording is in {spare} instead"
        raise UsageError(problem) from None


def _die_of(number: int) -> None:
    """Ends as Python does on that signal, so that a shell's loop or a scheduler sees the signal."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
