"""Core's errors, and the search for the user's line that they name."""

import os
import sys
from types import FrameType
from typing import NamedTuple


class UserSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class OperatorError(RuntimeError):
    """A control-flow operator was given something that it cannot take."""

    def __init__(self, operator: str, problem: str) -> None:
        site = user_site()
        super().__init__(f"{operator}{f' at {site}' if site else ''}: {problem}")


class CaptureError(RuntimeError):
    """What ran cannot be held in a graph. A direct call then leaves the gradient to autograd."""

    def __init__(self, problem: str, site: UserSite | None = None) -> None:
        super().__init__(f"{problem} ({site})" if site else problem)


_LIBRARIES = ("torch.", "contextlib.", "gradwalk.core.", "gradwalk.tracer.")
_is_users: dict[str, bool] = {}


def user_site() -> UserSite | None:
    """The innermost running line that is neither PyTorch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        found = _is_users.get(file)
        if found is None:
            module = f"{frame.f_globals.get('__name__')}."
            found = _is_users[file] = not (
                module.startswith(_LIBRARIES) or file.startswith("<gradwalk")
            )
        if found:
            return UserSite(file, frame.f_lineno)
        frame = frame.f_back
    return None
