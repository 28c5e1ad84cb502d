"""The names by which the user's functions know the tensors that a control-flow call reads."""

import inspect
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ...core.taping.input_names import variables
from ...core.taping.pytrees import argument_names
from ...core.torch_private import leaf_paths, tree_flatten
from ..standin.reach import is_library
from .replicas import ScriptCall

_MOST_OBJECTS = 20_000


def names_of(inputs: list[Tensor], call: ScriptCall) -> list[str]:
    """The user's name for each input if there is one, or else the operator's."""
    leaves, _ = tree_flatten((call.args, call.kwargs))
    labels = argument_names(call.theirs, call.args)
    labels += [name + path for name, tree in call.kwargs.items() for path in leaf_paths(tree)]
    names = dict(zip(map(id, leaves), labels, strict=True))
    functions = [leaf for leaf in leaves if callable(leaf)]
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
    if isinstance(obj, FunctionType):
        return [
            (name, inspect.unwrap(obj)),
            *(() if is_library(obj.__module__) else variables(obj)),
        ]
    members: dict[str, Any] = {}
    if isinstance(obj, nn.Module):
        members.update(obj.named_parameters(recurse=False))
        members.update(obj.named_children())
    if isinstance(obj, nn.Module) or not is_library(type(obj).__module__):
        members.update(getattr(obj, "__dict__", {}))
    return [(f"{name}.{key}" if name else key, member) for key, member in members.items()]
