"""Finds what lies at the end of a path of attributes and keys, without running the user's code."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from ...torch_private import child_modules
from .elements import Step

_SEQUENCES = (list, tuple, deque)
_LONGEST_KEY = 200
"""In characters or bits."""


def is_module(value: Any) -> bool:
    return issubclass(type(value), Module)


def follow(path: Sequence[Step], variables: Sequence[Any]) -> tuple[Any, str]:
    """What lies at the end, and the way there with its keys filled in, such as `.states[1]`.

    The value is None where it would take a property, `__getattr__` or `__getitem__` to go on.
    """
    value: Any = variables[0]
    way = ""
    for step in path:
        if isinstance(step, str):
            value, way = _attribute(value, step), f"{way}.{step}"
            continue
        which, key = step
        if which is not None:
            given: Any = variables[which]
            key = given + key if type(given) is int else given
        kind = type(value)
        if issubclass(kind, dict) and _fits_in_a_name(key):
            value = dict.get(value, key)
        elif kind in _SEQUENCES and type(key) is int and -len(value) <= key < len(value):
            value = value[key := key % len(value)]
        else:
            return None, way
        way += f"[{key!r}]"
    return value, way


def _fits_in_a_name(key: Any) -> bool:
    if type(key) is str:
        return len(key) <= _LONGEST_KEY
    return type(key) is int and key.bit_length() <= _LONGEST_KEY


def _attribute(owner: Any, name: str) -> Any:
    try:
        fields = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    if name not in fields and is_module(owner):
        fields = child_modules(owner)
    # TorchScript's table of children has no `get`.
    return fields[name] if name in fields else None  # noqa: SIM401
