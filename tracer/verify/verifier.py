"""Receives the calls that a script makes, and verifies each distinct situation once."""

from collections.abc import Callable
from typing import Any


class Verifier:
    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder

    def function_called(self, cls: type, args: tuple[Any, ...]) -> None:
        """The recorder's `on_function`."""

    def operator_called(self, ours: Callable[..., Any], theirs: Any, args: Any, kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    def close(self) -> None:
        pass
