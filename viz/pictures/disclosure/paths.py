"""Takes the folders of this machine out of what is handed on."""

import re
from collections.abc import Iterable

_ROOT = r"(?:file://[^/\s]*/|/(?=[\w.~${])|[A-Za-z]:[\\/]|\\\\+(?=[\w.$-]+\\))"
_ABSOLUTE = re.compile(
    # Between quotes a path may hold spaces. Elsewhere it may if a further folder follows them.
    rf"""(?<=(?P<quote>['"`])){_ROOT}.*?(?=(?P=quote))"""
    rf"""|(?:(?<![\w.)\]}}/\\<~*…])|(?<=\\[nt])){_ROOT}"""
    r"""(?:[^\s'"`,;:()]| (?=(?:[\w.-]+ ){0,2}[\w.-]+[\\/]\w))*"""
)
_FILE_NAME = re.compile(r"[\\/]([^\\/\s]+\.\w+\W*)$")
_MOST_PARTS = 2
_HOME = re.compile(r"(?:home|Users)[\\/]+[^\\/]*$")


def without_paths(text: str) -> str:
    """`/home/ann/data/x.pt` becomes `…/x.pt`, and a folder becomes `…`."""
    return _ABSOLUTE.sub(_shortened, text)


def _shortened(path: re.Match[str]) -> str:
    name = _FILE_NAME.search(path[0])
    return f"…/{name[1]}" if name and not _HOME.search(path[0]) else "…"


def short_names(files: Iterable[str]) -> dict[str, str]:
    """Each file's name, with its folder or else a number where another file has that name too."""
    parts = {file: file.lstrip("/").split("/") for file in files}
    names = {}
    for file, own in parts.items():
        others = [other for other in parts.values() if other is not own]
        length = 1
        while length < len(own) and any(other[-length:] == own[-length:] for other in others):
            length += 1
        # A folder further out may be named after its owner.
        is_long = length > _MOST_PARTS
        names[file] = f"#{len(names) + 1}/{own[-1]}" if is_long else "/".join(own[-length:])
    return names
