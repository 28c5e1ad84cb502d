"""The Python objects that the user's functions can reach, and how to put them back as they were."""

import inspect
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 20_000
_LIBRARIES = sys.stdlib_module_names | {"gradwalk", "numpy", "torch"}
_MISSING = object()


def reachable(roots: list[Any]) -> Iterator[tuple[str, Any]]:
    """What the roots lead to, nearest first, each once and under the name that led to it."""
    queue = deque(("", root) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, obj = queue.popleft()
        if id(obj) not in seen and not isinstance(obj, str | int | float | None):
            seen[id(obj)] = obj
            yield name, obj
            queue.extend(_members(name, obj))


def snapshot(roots: list[Any]) -> Callable[[], None]:
    """A function that undoes changes to variables, attributes, containers and generators."""
    undos = [undo for _, obj in reachable(roots) for undo in _undos(obj)]

    def restore() -> None:
        for undo in undos:
            undo()

    return restore


def _members(name: str, obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, list | tuple | dict) and len(obj) <= _MOST_OBJECTS:
        items = obj.items() if isinstance(obj, dict) else enumerate(obj)
        return [(f"{name}[{key!r}]", item) for key, item in items]
    if isinstance(obj, partial):
        return [(name, obj.func), *obj.keywords.items(), *((name, arg) for arg in obj.args)]
    if isinstance(obj, MethodType):
        return [("self", obj.__self__), (name, obj.__func__)]
    if isinstance(obj, staticmethod | classmethod):
        return [(name, obj.__func__)]
    if isinstance(obj, FunctionType):
        wrapped = [(name, inspect.unwrap(obj))]
        return wrapped if _is_library(obj) else [*wrapped, *_variables(obj).items()]
    prefix = f"{name}." if name else ""
    members: dict[str, Any] = {}
    if isinstance(obj, torch.nn.Module):
        members.update(obj.named_parameters(recurse=False))
        members.update(obj.named_children())
    if _has_attributes(obj):
        members.update(vars(obj))
        members["__class__"] = type(obj)
    return [(prefix + key, member) for key, member in members.items()]


def _variables(function: FunctionType) -> dict[str, Any]:
    found = {name: function.__globals__.get(name) for name in _global_names(function)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        found[name] = _contents(cell)
    return found


def _global_names(function: FunctionType) -> list[str]:
    codes = [function.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [name for code in codes for name in code.co_names if name in function.__globals__]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_library(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def _has_attributes(obj: Any) -> bool:
    if isinstance(obj, type):
        return not _is_library(obj)
    own = isinstance(obj, torch.nn.Module) or not _is_library(type(obj))
    return own and hasattr(obj, "__dict__")


def _undos(obj: Any) -> Iterator[Callable[[], Any]]:
    """Each leaves alone what has not changed: the script may be iterating over it."""
    if isinstance(obj, list | deque | set):
        yield partial(_reset_collection, obj, list(obj))
    elif isinstance(obj, dict):
        yield partial(_reset_mapping, obj, dict(obj))
    elif isinstance(obj, torch.Generator):
        yield partial(obj.set_state, obj.get_state())
    elif isinstance(obj, np.random.Generator):
        yield partial(setattr, obj.bit_generator, "state", obj.bit_generator.state)
    elif type(obj) is random.Random:
        yield partial(obj.setstate, obj.getstate())
    elif isinstance(obj, FunctionType) and not _is_library(obj):
        names = {name: obj.__globals__[name] for name in _global_names(obj)}
        yield partial(obj.__globals__.update, names)
        for cell in obj.__closure__ or ():
            if _contents(cell) is not _MISSING:
                yield partial(setattr, cell, "cell_contents", cell.cell_contents)
    elif _has_attributes(obj) and isinstance(obj, type):
        yield partial(_reset_class, obj, dict(vars(obj)))
    elif _has_attributes(obj):
        yield partial(_reset_mapping, vars(obj), dict(vars(obj)))


def _reset_collection(collection: Any, before: list[Any]) -> None:
    if len(collection) != len(before) or not all(map(operator.is_, collection, before)):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(before)


def _reset_mapping(mapping: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in mapping.keys() - before.keys():
        del mapping[key]
    for key, item in before.items():
        if mapping.get(key, _MISSING) is not item:
            mapping[key] = item


def _reset_class(cls: type, before: dict[str, Any]) -> None:
    for name in vars(cls).keys() - before.keys():
        delattr(cls, name)
    for name, member in before.items():
        if vars(cls).get(name, _MISSING) is not member:
            setattr(cls, name, member)
