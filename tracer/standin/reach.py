"""A quick look at what some functions could possibly read, which often spares importing Dynamo."""

import gc
import sys
import weakref
from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ...core.taping.input_names import variables
from ...core.taping.pytrees import PLAIN

_MOST_OBJECTS = 4000
_LIBRARIES = {"torch", "numpy", "gradwalk", *sys.stdlib_module_names} - {"__main__", "sys"}
_FIND_BY_NAME = {"globals", "eval", "import_module"}


def may_reach_others(roots: Iterable[Any], known: Collection[int]) -> bool:
    """Whether they may lead to a tensor that requires a gradient and whose id is not `known`.

    It runs none of the user's code, and where in doubt it says yes.
    """
    pending, seen = list(roots), set[int]()
    for item in pending:
        kind = type(item)
        if id(item) in seen or issubclass(kind, PLAIN):
            continue
        seen.add(id(item))
        if len(seen) > _MOST_OBJECTS or issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            return True
        if issubclass(kind, Tensor):
            if id(item) not in known and item.requires_grad:
                return True
            pending += vars(item).values()
        elif issubclass(kind, ModuleType):
            if not _is_library(item.__name__):
                return True
        elif kind is FunctionType:
            named = variables(item)
            if any(name in _FIND_BY_NAME for name, _ in named):
                return True
            pending += (item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item))
            if not _is_library(item.__globals__.get("__name__")):
                # A name may also be that of a module which the function imports.
                pending += (
                    each for name, value in named for each in (value, sys.modules.get(name))
                )
        elif not (issubclass(kind, type | BuiltinFunctionType) and _is_library(item.__module__)):
            pending += gc.get_referents(item)
    return False


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
