"""`gradwalk record`: runs a script as Python would, and saves the recording."""

import argparse
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ... import tracer
from ...tracer.launch import LaunchError, run_script
from ...tracer.launch.ending import exit_status
from ...tracer.store.file.destination import SUFFIX, require_writable, starts_as_recording
from ..errors import UsageError
from .console import say_to
from .target import (
    add_target,
    departures_of,
    is_saved,
    nothing_recorded,
    options_of,
    remarks_on,
    require_script,
    target_of,
)

if TYPE_CHECKING:
    from ...tracer.recording import Recording

_CONTENTS = "your source, arguments, output and tensor values"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=_file_name,
        metavar="FILE",
        help=f"where to save (default: the script's name with {SUFFIX}); "
        "under torchrun, each rank adds .rankN to the name",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="do not say what was saved")


def run(args: argparse.Namespace) -> int:
    target, options = target_of(args), options_of(args)
    file = _File(_for_this_rank(Path(args.output or _default_name(target))), args.quiet)
    if is_saved(target):
        file.prepare()
        file.save(tracer.load(target[0]))
        return 2 * file.failed
    require_script(target)
    file.prepare()

    def keep(recording: "Recording") -> None:
        from ...tracer.store.blank import is_blank  # It imports NumPy.

        remarks = remarks_on(recording, options) + departures_of(recording)
        if is_blank(recording) and not remarks:
            remarks = [nothing_recorded(recording)]
        for remark in remarks:
            file.say(remark)
        file.save(recording)

    try:
        ending = run_script(target, args.script_arguments, options, keep, file.say)
    except LaunchError as error:
        raise UsageError(str(error)) from None
    return 2 if file.failed else exit_status(ending)


class _File:
    def __init__(self, path: Path, quiet: bool) -> None:
        # The script may change directory, and may make a log of its own `sys.stderr`.
        self._shown, self._path, self._quiet = path, path.absolute(), quiet
        self.say = partial(say_to, sys.stderr)
        self.failed = False

    def prepare(self) -> None:
        """Finds out now, not after an hour's run."""
        try:
            if not self._path.parent.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
            require_writable(self._path)
        except OSError as error:
            raise UsageError(self._problem(error)) from None

    def save(self, recording: "Recording") -> None:
        # These import NumPy, which had to wait for the script.
        from ...tracer.plain import count
        from ...tracer.store.blank import is_blank
        from ..text.words import byte_size

        try:
            if is_blank(recording) and starts_as_recording(self._path):
                self.say(f"kept the earlier recording in {self._shown}")
                return
            recording.save(self._path)
        except OSError as error:
            self.failed = True
            self.say(self._problem(error) + self._save_elsewhere(recording))
            return
        if not self._quiet:
            steps, size = count(len(recording), "step"), byte_size(self._path.stat().st_size)
            self.say(f"saved {steps} to {self._shown} ({size}); it holds {_CONTENTS}")

    def _save_elsewhere(self, recording: "Recording") -> str:
        with suppress(OSError):
            spare = Path(tempfile.mkdtemp(prefix="gradwalk-"), self._path.name)
            recording.save(spare)
            return f"; the recording is in {spare} instead"
        return ""

    def _problem(self, error: OSError) -> str:
        return f"cannot write {self._shown}: {error.strerror}"


def _file_name(text: str) -> str:
    """`Path` would make a file of `runs/`. And "" is what a shell makes of an unset variable."""
    if not os.path.basename(text):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in a file's name")
    return text


def _default_name(target: list[str]) -> str:
    return (target[1] if len(target) == 2 else Path(target[0]).absolute().stem) + SUFFIX


def _for_this_rank(path: Path) -> Path:
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    if not rank.isdigit() or size == "1" or path.is_dir():
        return path
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
