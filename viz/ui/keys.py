"""Every action, with its keys. The bindings, the help and the command palette all read this."""

from typing import NamedTuple

from textual.binding import Binding, BindingType


class Command(NamedTuple):
    keys: tuple[str, ...]
    action: str
    title: str


def _group(*rows: tuple[str, str, str]) -> tuple[Command, ...]:
    return tuple(Command(tuple(keys.split()), action, title) for keys, action, title in rows)


COMMANDS = {
    "Move": _group(
        ("s", "step(1)", "Step"),
        ("S", "step(-1)", "Rewind one step"),
        ("n", "next(1)", "Next operator, over calls"),
        ("N", "next(-1)", "Rewind one operator"),
        ("f", "finish(1)", "Finish the scope"),
        ("F", "finish(-1)", "Rewind out of the scope"),
        ("c", "continue(1)", "Continue to a breakpoint or error"),
        ("C", "continue(-1)", "Rewind to a breakpoint or error"),
        ("]", "iteration(1)", "Same operator, next iteration"),
        ("[", "iteration(-1)", "Same operator, previous iteration"),
        ("}", "iteration(1, True)", "Next iteration of the outer loop"),
        ("{", "iteration(-1, True)", "Previous iteration of the outer loop"),
        ("g", "start", "Start of the run"),
        ("G", "end", "End of the run"),
        ("space", "play", "Play or pause"),
    ),
    "Jump": _group(
        ("w", "why(1)", "Why: one step towards the cause"),
        ("W", "why(-1)", "Why: one step towards the effect"),
        ("m", "mirror", "Mirror: forward step ↔ its backward"),
        ("M", "next_pass", "Its backward in the next pass"),
        ("p", "producer", "Producer of the value"),
        ("P", "consumers", "Consumers of the value"),
        ("!", "next_finding", "Next finding"),
        (":", "go_to", "Go to a step or iteration by number"),
        ("/", "search", "Search"),
        (";", "search_again(1)", "Next match"),
        ("'", "search_again(-1)", "Previous match"),
        ("< ctrl+o", "retrace(-1)", "Undo a jump"),
        (">", "retrace(1)", "Redo a jump"),
        (".", "tour(1)", "Tour: next stop"),
        (",", "tour(-1)", "Tour: previous stop"),
    ),
    "Inspect": _group(
        ("b", "toggle_breakpoint", "Breakpoint on the source line"),
        ("B", "add_breakpoint", "Breakpoint on anything, with a condition"),
        ("i", "next_value", "Select the step's next value"),
        ("I", "partner", "Select its gradient, or its value"),
        ("x", "show('table')", "Table of its elements"),
        ("X", "slice", "Slice the table"),
        ("ctrl+s", "save_value", "Save the value to a file"),
        ("=", "show('console')", "Python console"),
        ("u", "frame(1)", "Up the call stack"),
        ("d", "frame(-1)", "Down the call stack"),
    ),
    "Graph": _group(
        ("v", "next_view", "Forward, joint or backward graph"),
        ("+", "graph('open')", "Open the node"),
        ("-", "graph('close')", "Close the node or its box"),
        ("a", "graph('toggle_operators')", "Show or fold all ATen steps"),
        ("A", "graph('toggle_views')", "Show or fold views and detach"),
        ("0", "graph('centre')", "Centre on the current node"),
    ),
    "Panes": _group(
        ("1", "deck('run')", "Run"),
        ("2", "deck('graph')", "Graph, code"),
        ("3", "deck('source')", "Source, output"),
        ("4", "deck('values')", "Values, table, console"),
        ("5", "deck('timeline')", "Timeline"),
        ("6", "deck('lists')", "Findings and the other lists"),
        ("o", "show('output')", "The script's output"),
        ("z", "maximise", "Maximise the pane, or restore"),
        *(
            ("", f"show('{pane}')", f"Show the {pane} pane")
            for pane in (
                "overview",
                "findings",
                "why",
                "breakpoints",
                "parameters",
                "memory",
                "code",
            )
        ),
    ),
    "General": _group(
        ("e", "export", "Export pictures"),
        ("r", "rerun", "Rerun the script, and keep the place"),
        ("V", "rerun(True)", "Rerun it with verification"),
        ("t", "switch_theme", "Light or dark theme"),
        ("ctrl+p", "command_palette", "Command palette"),
        ("?", "help", "Help"),
        ("q", "quit", "Quit"),
    ),
}
ALL_COMMANDS = [command for group in COMMANDS.values() for command in group]


def bindings() -> list[BindingType]:
    # Textual reads a comma as a separator between keys.
    return [
        Binding(key.replace(",", "comma"), command.action, command.title)
        for command in ALL_COMMANDS
        for key in command.keys
    ]
