"""`gradwalk diff A B`: where two runs part."""

import argparse
import math
import shlex
from collections.abc import Iterator
from typing import Any

from ...tracer import query
from ...tracer.analysis.diff.compare import Difference, Parting, diff
from ...tracer.analysis.diff.distance import Distance
from ...tracer.analysis.wording import iterations
from ...tracer.plain import count, plain
from ...tracer.recording import Recording
from ...tracer.signals import die_of
from ..errors import UsageError
from ..text.report import spot_json
from ..text.words import number
from .console import print_json
from .target import add_recording_flags, is_saved, number_type, open_words

_MOST_PARAMETERS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tolerance = number_type("a tolerance such as 1e-3", lambda value: 0 <= value < math.inf)
    for name in "ab":
        parser.add_argument(name, metavar=name.upper(), help="a script, or a saved .gradwalk file")
    parser.add_argument(
        "--rtol",
        type=tolerance,
        help="the difference to allow, relative to a tensor's largest magnitude "
        "(default: 1e-4; 0.01 or 0.05 if only one run uses float16 or bfloat16)",
    )
    parser.add_argument(
        "--atol",
        type=tolerance,
        help="the difference to allow on top of that "
        "(default: 1e-7 for a forward value; for a gradient, its rounding error)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_recording_flags(parser)


def run(args: argparse.Namespace) -> int:
    a, b = (_open(target, args) for target in (args.a, args.b))
    difference = diff(a, b, args.rtol, args.atol)
    if not difference.paired and not difference.parting:
        raise UsageError(f"nothing was compared: no operator of {args.a} or {args.b} was recorded")
    if args.json:
        print_json(_as_json(difference))
    else:
        for line in _report(difference, {"A": (args.a, a), "B": (args.b, b)}):
            print(plain(line))
    return 1 if difference.parting else 0


def _open(target: str, args: argparse.Namespace) -> Recording:
    recording = open_words([target], args)
    ending = recording.run.ending
    # Half a run is nothing to compare, and whoever sent the signal wants no second run.
    if ending.kind == "interrupted" and not is_saved([target]):
        die_of(ending.exit_code - 128)
    return recording


def _report(difference: Difference, runs: dict[str, tuple[str, Recording]]) -> Iterator[str]:
    if difference.parting:
        yield from _parting_lines(difference.parting, runs)
    else:
        yield (
            "The runs agree in all that was compared." if difference.caveats else "The runs agree."
        )
    if difference.parameters:
        yield ""
        yield f"Gradients that differ most, after backward pass {difference.parameters_pass}:"
        shown = difference.parameters[:_MOST_PARAMETERS]
        width = max(len(name) for name, _ in shown)
        yield from (f"  {name:{width}}  {_gap_text(gap)}" for name, gap in shown)
        if rest := len(difference.parameters) - len(shown):
            yield f"  and {rest} more"
    yield ""
    yield (
        f"{count(difference.paired, 'forward step')} paired, {difference.only_in_a:,} only in A, "
        f"{difference.only_in_b:,} only in B; rtol {difference.rtol:g}, atol {difference.atol:g}"
    )
    yield from (f"Note: {caveat}." for caveat in difference.caveats)


def _parting_lines(parting: Parting, runs: dict[str, tuple[str, Recording]]) -> Iterator[str]:
    yield f"The runs part in the {parting.phase}: {parting.message}"
    if parting.gap:
        yield f"  {_gap_text(parting.gap)}"
    for (label, (target, recording)), spot in zip(
        runs.items(), (parting.a, parting.b), strict=True
    ):
        if spot is None:
            continue
        places = [f"{spot.site.file}:{spot.site.line}"] if spot.site else []
        places += [*iterations(spot.within, spot.site), f"step {spot.step}"]
        yield ""
        yield f"  {label}  {', '.join(places)}"
        if spot.site and (line := query.source_line(recording, spot.site)):
            yield f"     {spot.site.line} │ {line.strip()}"
        yield f"     gradwalk {shlex.quote(target)} --at {spot.step}"


def _gap_text(gap: Distance) -> str:
    a, b = (number(x, 6) if isinstance(x, float) else str(x) for x in (gap.a, gap.b))
    relative = f" (relative difference {number(gap.relative)})" if gap.relative < math.inf else ""
    return f"{gap.what}: {a} in A, {b} in B{relative}"


def _as_json(difference: Difference) -> dict[str, Any]:
    parting = difference.parting
    return {
        **vars(difference),
        "parting": parting
        and {
            **parting._asdict(),
            "a": parting.a and {"op": parting.a.op, **spot_json(parting.a)},
            "b": parting.b and {"op": parting.b.op, **spot_json(parting.b)},
            "gap": parting.gap and parting.gap._asdict(),
        },
        "parameters": [{"name": name, **gap._asdict()} for name, gap in difference.parameters],
    }
