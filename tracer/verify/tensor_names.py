"""The names by which the user's functions know the tensors that a control-flow call reads."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from . import autograd_private
from .replicas import ScriptCall
from .result import argument_names

_MOST_OBJECTS = 20_000
_LIBRARIES = sys.stdlib_module_names | {"gradwalk", "numpy", "torch"}


def names_of(inputs: list[Tensor], call: ScriptCall) -> list[str]:
    """The user's name for each input if there is one, or else the operator's."""
    arguments = dict(zip(argument_names(call.theirs, len(call.args)), call.args, strict=True))
    arguments |= call.kwargs
    functions = [leaf for leaf in autograd_private.flatten(arguments) if callable(leaf)]
    names = {
        id(leaf): name + path
        for name, argument in arguments.items()
        for path, leaf in autograd_private.flatten_with_paths(argument)
    }
    for function in functions:
        names |= {id(obj): name for name, obj in getattr(function, "__globals__", {}).items()}
    names |= {id(obj): name for name, obj in _reachable(functions) if name}
    return [names.get(id(tensor), "(a closed-over tensor)") for tensor in inputs]


def _reachable(roots: list[Any]) -> Iterator[tuple[str, Any]]:
    """What the roots lead to, nearest first, each once and under the name that led to it."""
    queue = deque(("", root) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, obj = queue.popleft()
        if id(obj) not in seen and not isinstance(obj, str | int | float | None):
            seen[id(obj)] = obj
            yield name, obj
            queue.extend(_members(name, obj))


def _members(name: str, obj: Any) -> list[tuple[str, Any]]:
    if isinstance(obj, list | tuple | dict) and len(obj) <= _MOST_OBJECTS:
        items = obj.items() if isinstance(obj, dict) else enumerate(obj)
        return [(f"{name}[{key!r}]", item) for key, item in items]
    if isinstance(obj, partial):
        return [(name, obj.func), *obj.keywords.items(), *((name, arg) for arg in obj.args)]
    if isinstance(obj, MethodType):
        return [("self", obj.__self__), (name, obj.__func__)]
    members: dict[str, Any] = {}
    if isinstance(obj, FunctionType):
        if not _is_library(obj):
            with suppress(ValueError):  # A variable of its closure is not yet assigned.
                variables = inspect.getclosurevars(obj)
                members = {**variables.globals, **variables.nonlocals}
        return [(name, inspect.unwrap(obj)), *members.items()]
    if isinstance(obj, torch.nn.Module):
        members.update(obj.named_parameters(recurse=False))
        members.update(obj.named_children())
    if isinstance(obj, torch.nn.Module) or not _is_library(type(obj)):
        members.update(getattr(obj, "__dict__", {}))
    return [(f"{name}.{key}" if name else key, member) for key, member in members.items()]


def _is_library(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES
