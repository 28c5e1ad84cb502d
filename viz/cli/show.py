"""`gradwalk show`: prints the outline of a run, or its graphs."""

import argparse

from ...tracer.plain import plain
from ..nesting import refuse_if_too_deep
from ..text.outline import outline_data
from ..text.outline_text import outline_text
from .console import print_json, say
from .target import add_target, departures_of, open_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and nothing else, on stdout"
    )
    parser.add_argument(
        "--graph",
        choices=["forward", "joint", "backward"],
        help="print this graph of each loop and branch instead",
    )


def run(args: argparse.Namespace) -> int:
    recording = open_target(args)
    refuse_if_too_deep(recording)
    for departure in departures_of(recording):
        say(departure)
    if args.graph:
        from .graph_texts import graphs_as_text

        graphs = graphs_as_text(recording, args.graph)
        if args.json:
            listed = [{"title": title, "text": text} for title, text in graphs.items()]
            print_json({**outline_data(recording), "graphs": listed})
        else:
            print("\n\n".join(f"# {plain(title)}\n{text}" for title, text in graphs.items()))
    elif args.json:
        print_json(outline_data(recording))
    else:
        print(outline_text(recording))
    return 0
