"""What instrumented code calls. Each of the user's modules holds this one as `__gradwalk__`."""

import builtins
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import compress, repeat
from operator import not_
from types import NoneType
from typing import Any, NamedTuple, Self

import torch

from ..recording import Binding, Site
from .elements import Step, follow

# Instrumented code takes its builtins from here, because a script may rebind them.
map, type = builtins.map, builtins.type

PLAIN = frozenset({bool, bytes, complex, float, int, NoneType, range, set, str})
"""Types that hold no tensor. The test is inlined, so that assigning one costs no call."""

_INERT = frozenset({bytes, dict, list, range, set, str, tuple, type({}.items()), type({}.values())})
"""Iterating over one of these runs no operator, so nothing can happen between two iterations."""
_PASSED = Binding.PASSED.value

Place = tuple[str, int, str, int, int, int]
"""A `Site`, with the code's own filename."""


class _Listener(NamedTuple):
    python: Any
    site_of: Callable[[Place], Site]


_listener: _Listener | None = None


def _always() -> bool:
    return True


resting: Callable[[], bool] = _always
"""Whether a function should run its body as it was written."""


@contextmanager
def listening(python: Any, owns: Callable[[str], str | None]) -> Iterator[None]:
    """Sends the probes' reports to `python`, a recorder's side for loops and names."""

    @lru_cache(maxsize=4096)
    def site_of(place: Place) -> Site:
        return Site(owns(place[0]) or place[0], *place[1:])

    _listen(_Listener(python, site_of))
    try:
        yield
    finally:
        _listen(None)


def is_listening() -> bool:
    return _listener is not None


def _listen(listener: _Listener | None) -> None:
    global _listener, resting
    _listener = listener
    resting = torch.compiler.is_dynamo_compiling if listener else _always


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _listen(None))

_NEW, _RUNNING, _SUSPENDED, _LEFT = range(4)


class Loop:
    """One execution of a loop. It starts at the first `advance`, once its iterable is made."""

    __slots__ = ("_kind", "_place", "_python", "_state", "_token")

    def __init__(self, kind: str, place: Place) -> None:
        self._kind, self._place, self._state = kind, place, _NEW

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.leave(error)

    def over(self, iterable: Any) -> Callable[[], Iterator[Any]]:
        """What makes a `for`'s iterator. It is all C, so the iterable finds the user's frame as
        its caller, and it holds on to no item."""
        if type(iterable) in _INERT:
            self.advance()
            if self._state == _RUNNING:
                begins = map(self._python.begin_iteration, repeat(self._token))
                return partial(compress, iterable, map(not_, begins))
        return partial(map, self.begin, iter(self.advance, 0), iterable)

    def advance(self) -> None:
        """Comes before each `next` of a `for`, and each test of a `while`."""
        if self._state == _RUNNING:
            self._python.end_iteration(self._token)
        elif self._state == _NEW and _listener:
            self._python = _listener.python
            self._token = self._python.enter_loop(self._kind, _listener.site_of(self._place))
            self._state = _RUNNING

    def begin(self, _advanced: None = None, item: Any = None) -> Any:
        if self._state == _RUNNING:
            self._python.begin_iteration(self._token)
        return item

    def leave(self, error: BaseException | None = None) -> None:
        self.resume()
        if self._state == _RUNNING:
            self._python.leave_loop(
                self._token, None if isinstance(error, GeneratorExit) else error
            )
        self._state = _LEFT

    def suspend(self) -> None:
        if self._state == _RUNNING:
            self._python.suspend(self._token)
            self._state = _SUSPENDED

    def resume(self) -> None:
        if self._state == _SUSPENDED:
            self._python.resume(self._token)
            self._state = _RUNNING


def once(place: Place) -> Iterator[Loop]:
    """A comprehension's `with`. If the comprehension raises, Python closes this generator."""
    with Loop("for", place) as loop:
        yield loop


def waking(*loops: Loop) -> Iterator[None]:
    """A generator expression's last clause: the first thing to run after each of its yields."""
    try:
        yield
    finally:
        resumed(None, *loops)


def same(item: Any) -> Any:
    return item


def suspended(item: Any, *loops: Loop) -> Any:
    """Passes on what a generator is about to yield from within `loops`, outermost first."""
    for loop in reversed(loops):
        loop.suspend()
    return item


def resumed(item: Any, *loops: Loop) -> Any:
    for loop in loops:
        loop.resume()
    return item


def delegated(iterable: Any, *loops: Loop) -> Generator[Any, Any, Any]:
    """`yield from iterable` (PEP 380), with `loops` open only while the iterable runs."""
    inner = iter(iterable)
    move: Callable[[Any], Any] = next
    argument: Any = inner
    while True:
        try:
            # A list, so that this frame has let go of the item when the caller gets it.
            box = [move(argument)]
        except StopIteration as stop:
            return stop.value
        try:
            sent = resumed((yield suspended(box.pop(), *loops)), *loops)
            move, argument = (next, inner) if sent is None else (inner.send, sent)
        except BaseException as error:
            resumed(None, *loops)
            if isinstance(error, GeneratorExit):
                getattr(inner, "close", _always)()
                raise
            if not hasattr(inner, "throw"):
                raise
            move, argument = inner.throw, error


def assigned(name: str, value: Any) -> Any:
    if _listener and type(value) not in PLAIN:
        _listener.python.assigned(name, value)
    return value


def passed(parameter: str, value: Any) -> None:
    if _listener:
        _listener.python.assigned(parameter, value, _PASSED)


def assigned_attribute(name: str, value: Any, path: tuple[str, ...]) -> None:
    """Reports `self.x`, found without running a property or `__getattr__` of the user's."""
    value, _ = follow(path, (value,))
    # A submodule, like a parameter or a buffer, goes by its name in `state_dict`.
    if not issubclass(type(value), torch.nn.Module):
        assigned(name, value)


def stored(text: str, root: str, path: tuple[Step, ...], *variables: Any) -> None:
    """Reports an `Element`, given the values of its variables."""
    if _listener and _listener.python.scope_has_steps():
        value, way = follow(path, variables)
        if type(value) not in PLAIN:
            _listener.python.stored(text, root + way, value)
