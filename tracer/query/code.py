"""The user's code: where a step ran, and the text there."""

import re

from ..store import Site, Store
from .cache import cached


def site_of(recording: Store, step: int) -> Site | None:
    return next(iter(recording.stack(step)), None)


@cached
def source_lines(recording: Store, file: str) -> list[str]:
    """A user file's lines, numbered as Python does: a form feed starts no new one."""
    text = recording.run.sources.get(file, "")
    return re.split(r"\r\n|\r|\n", text.removesuffix("\n")) if text else []


def source_line(recording: Store, site: Site | None) -> str:
    return "".join(source_lines(recording, site.file)[site.line - 1 : site.line]) if site else ""
