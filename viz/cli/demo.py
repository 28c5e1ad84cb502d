"""`gradwalk demo`: lists the teaching demos, or opens one as a guided tour."""

import argparse
from pathlib import Path

from ..errors import UsageError
from ..tours import read_tour
from .main import parser_of

# The same folder in the checkout and in an installed package.
EXAMPLES = Path(__file__).parents[2] / "examples"
COURSE = (
    "chain_rule", "joint", "atan2", "cond", "while_loop", "scan", "associative_scan", "map",
    "bug_hunt",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a demo's name, or its number")
    parser.add_argument(
        "--residuals", choices=["save", "recompute"], default="save", help="(default: save)"
    )


def run(args: argparse.Namespace) -> int:
    if args.name is None:
        print("A course in reverse-mode differentiation. Open a demo with `gradwalk demo NAME`.\n")
        for number, name in enumerate(COURSE, 1):
            print(f"  {number}  {name:18}{read_tour(EXAMPLES / f'{name}.toml').title}")
        print(f"\nThe scripts and their tours are in {EXAMPLES}")
        return 0
    name = {str(number): name for number, name in enumerate(COURSE, 1)}.get(args.name, args.name)
    if name not in COURSE:
        raise UsageError(f"there is no demo called {name}; choose from {', '.join(COURSE)}")
    script = EXAMPLES / f"{name}.py"
    words = [str(script), "--tour", str(script.with_suffix(".toml")), "--residuals", args.residuals]
    view = parser_of("view").parse_args([*words, "--no-verify"])
    view.script_arguments = args.script_arguments
    return view.run(view)
