"""Cuts a source file down to some of its statements, with the headers that enclose them.

It reads tokens and no syntax tree, because the file may be written for a newer Python.
"""

import tokenize
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from tokenize import TokenInfo

from ....tracer.store import Site
from .paths import without_paths

_LATER_CLAUSES = {"elif", "else", "except", "finally"}
_DEFINITIONS = {"@", "class", "def"}
_HEADERS = {"case", "class", "def", "for", "if", "match", "try", "while", "with", *_LATER_CLAUSES}
_TEXT_IN_TEMPLATES = ("FSTRING_MIDDLE", "TSTRING_MIDDLE")
_CUT = "…"


@dataclass(eq=False)
class _Statement:
    """A simple statement, a decorator, or a header up to its colon."""

    depth: int
    needs: "_Statement | None" = None
    """What it cannot be read without: its header, its decorator, or the `if` of an `else`."""
    tokens: list[TokenInfo] = field(default_factory=list)
    is_header: bool = False

    @property
    def keyword(self) -> str:
        return next((token.string for token in self.tokens if token.string != "async"), "")


def only_statements(
    lines: list[str], operators: Iterable[Site], callers: Iterable[Site]
) -> dict[int, str]:
    """The lines that are left, by number. They hold no comment and no absolute path.

    Strings are blanked in `callers` and in definitions, through which settings and keys travel.
    """
    statements = list(_statements(lines))
    whole = set(_at(statements, lines, operators))
    shown = whole | set(_at(statements, lines, callers))
    for statement in list(shown):
        while statement := statement.needs:
            shown.add(statement)
            if statement.keyword not in _DEFINITIONS:
                whole.add(statement)

    page = _Page(lines)
    for statement in statements:
        if statement in shown:
            for token in statement.tokens:
                page.write(token, _censored(token, statement in whole))
        else:
            page.skip(statement.tokens)
    return page.finished()


def _statements(lines: list[str]) -> Iterator[_Statement]:
    latest: list[_Statement] = []
    """The last statement so far, and its headers."""
    for statement in _split(lines):
        before = None
        while latest and latest[-1].depth >= statement.depth:
            before = latest.pop()
        follows = before and (before.keyword == "@" or statement.keyword in _LATER_CLAUSES)
        statement.needs = before if follows else next(reversed(latest), None)
        latest.append(statement)
        yield statement


def _split(lines: list[str]) -> Iterator[_Statement]:
    depth = brackets = lambdas = 0
    current = _Statement(depth)
    # What follows a syntax error is left out.
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
            text = token.string if token.type in (tokenize.OP, tokenize.NAME) else ""
            if token.type in (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT):
                if current.tokens:
                    yield current
                depth += (token.type == tokenize.INDENT) - (token.type == tokenize.DEDENT)
                current = _Statement(depth)
            elif token.type not in (tokenize.COMMENT, tokenize.NL, tokenize.ENDMARKER):
                current.tokens.append(token)
            brackets += (text in ("(", "[", "{")) - (text in (")", "]", "}"))
            if brackets:
                continue
            if text == "lambda" or (text == ":" and lambdas):
                lambdas += 1 if text == "lambda" else -1
            elif text == ";" or (text == ":" and current.keyword in _HEADERS):
                current.is_header = text == ":"
                yield current
                current = _Statement(current.depth + current.is_header)


def _at(
    statements: list[_Statement], lines: list[str], sites: Iterable[Site]
) -> Iterator[_Statement]:
    starts = [statement.tokens[0].start for statement in statements]
    ends = [statement.tokens[-1].end for statement in statements]
    for site in sites:
        first, stop = bisect_left(ends, (site.line, 0)), bisect_left(starts, (site.line + 1, 0))
        if first < stop and site.column >= 0:
            before = lines[site.line - 1].encode(errors="replace")[: site.column]
            place = (site.line, len(before.decode(errors="ignore")))
            yield statements[max(bisect_right(starts, place) - 1, first)]
        elif first < stop and (stop == first + 1 or statements[first].is_header):
            yield statements[first]


def _censored(token: TokenInfo, with_strings: bool) -> str:
    if tokenize.tok_name[token.type] in _TEXT_IN_TEMPLATES:
        quoted = without_paths(f'"{token.string}"')
        return quoted[1:-1] if with_strings else _CUT
    if token.type == tokenize.STRING:
        return without_paths(token.string) if with_strings else f'"{_CUT}"'
    return token.string


class _Page:
    """Starts empty and takes only chosen tokens, so no other text can slip through."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._written: dict[int, str] = {}
        self._reached: dict[int, int] = {}
        """For each line, the column of the source up to which it is written."""
        self._shown: set[int] = set()

    def write(self, token: TokenInfo, text: str) -> None:
        self._put(token.start, token.end, text)
        self._shown.update(range(token.start[0], token.end[0] + 1))

    def skip(self, tokens: list[TokenInfo]) -> None:
        """Leaves a mark, in case another statement on the same line is shown."""
        mark = _CUT + ";" * (tokens[-1].string == ";")
        start, end = tokens[0].start, tokens[-1].end
        self._put(
            start, end, mark if start[0] == end[0] else _CUT + "\n" * (end[0] - start[0]) + mark
        )

    def finished(self) -> dict[int, str]:
        """Empty lines between two that are shown stay, since they hide nothing."""
        kept: dict[int, str] = {}
        for number in sorted(self._shown):
            between = range(next(reversed(kept), 0) + 1, number)
            if not any(self._lines[at - 1].strip() for at in between):
                kept |= dict.fromkeys(between, "")
            kept[number] = self._written.get(number, "")
        return kept

    def _put(self, start: tuple[int, int], end: tuple[int, int], text: str) -> None:
        line, column = start
        space = self._lines[line - 1][self._reached.get(line, 0) : column]
        parts = ("".join(filter(str.isspace, space)) + text).split("\n")
        for number, part in enumerate(parts, line):
            self._written[number] = self._written.get(number, "") + part
        self._reached[end[0]] = end[1]
