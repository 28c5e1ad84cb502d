"""Finds what `states[layer] = …` or `states.append(…)` has stored, without the user's code."""

import ast
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.nn import Module

from ..torch_private import child_modules

Step = str | tuple[int | None, Any]
"""An attribute, or a key: which variable it is, if any, and the constant that is added to that."""

_SEQUENCES = (list, tuple, deque)
_LONGEST_KEY = 200
"""In characters or bits."""


class Element(NamedTuple):
    text: str
    variables: tuple[str, ...]
    """The one in which the path begins, then those of its keys."""
    path: tuple[Step, ...]


def element_of(node: ast.AST) -> Element | None:
    """For a target that has a subscript, or a call of `append`. Its keys must be simple."""
    match node:
        case ast.Call(ast.Attribute(container, "append"), [_], []):
            node = ast.Subscript(container, ast.Constant(-1), ast.Load())
    part, keys, path = node, [], []
    while isinstance(part, ast.Attribute | ast.Subscript):
        step = part.attr if isinstance(part, ast.Attribute) else _key(part.slice, keys)
        if step is None:
            return None
        path.insert(0, step)
        part = part.value
    if not isinstance(part, ast.Name) or all(isinstance(step, str) for step in path):
        return None
    return Element(ast.unparse(node), (part.id, *keys), tuple(path))


def _key(node: ast.expr, variables: list[str]) -> Step | None:
    match node:
        case ast.Constant(int(constant) | str(constant)):
            return None, constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int(constant))):
            return None, -constant
        case ast.Name(name):
            offset = 0
        case ast.BinOp(ast.Name(name), ast.Add() | ast.Sub() as sign, ast.Constant(int(constant))):
            offset = constant if isinstance(sign, ast.Add) else -constant
        case _:
            return None
    variables.append(name)
    return len(variables), offset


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
    if name not in fields and issubclass(type(owner), Module):
        fields = child_modules(owner)
    # TorchScript's table of children has no `get`.
    return fields[name] if name in fields else None  # noqa: SIM401
