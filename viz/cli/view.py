"""`gradwalk view`: opens the terminal UI."""

import argparse
import signal
from collections.abc import Callable
from dataclasses import replace

from ...tracer.recording import Recording
from .. import ui
from ..errors import UsageError
from ..tours import load_tour, read_tour
from . import child
from .target import (
    add_target,
    is_saved,
    nothing_recorded,
    open_target,
    options_of,
    require_script,
    target_of,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--at", type=int, metavar="STEP", help="open at this step, counted from 0")
    parser.add_argument("--tour", metavar="FILE", help="play a guided tour of the script")


def run(args: argparse.Namespace) -> int:
    target = target_of(args)
    require_script(target)
    if args.tour:
        read_tour(args.tour)
    ui.require_terminal()
    rerun = _rerun(target, args)
    recording = open_target(args)
    ending = recording.run.ending
    # Ctrl-C asks to see what ran so far. After any other signal, the terminal may be gone.
    if rerun and ending.kind == "interrupted" and ending.exit_code != 128 + signal.SIGINT:
        return ending.exit_code
    if not len(recording):
        raise UsageError(nothing_recorded(recording))
    if args.at is not None and not 0 <= args.at < len(recording):
        raise UsageError(f"--at {args.at}: the steps are 0 to {len(recording) - 1}")
    tour = load_tour(args.tour, recording) if args.tour else None
    ui.view(recording, at=args.at, tour=tour, rerun=rerun)
    return 0


def _rerun(target: list[str], args: argparse.Namespace) -> Callable[[bool], Recording] | None:
    """A saved file is only data: the command that it names is never run."""
    if is_saved(target):
        return None
    options = options_of(args)

    def rerun(verify: bool) -> Recording:
        nonlocal options
        wanted = replace(options, verify=verify or options.verify)
        recording = child.record_apart(target, args.script_arguments, wanted, "nowhere")
        options = wanted
        return recording

    return rerun
