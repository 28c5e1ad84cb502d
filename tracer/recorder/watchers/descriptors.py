"""Wrappers for `Tensor`'s builtin methods and attributes that a script cannot tell from them."""

from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any


class WrappedMethod:
    """Compares, hashes and pickles as the builtin method that it wraps. A `__torch_function__`
    often looks methods up in a table, which may be older than the recording."""

    def __init__(self, wrapper: Callable[..., Any], method: Any) -> None:
        update_wrapper(self, method)
        self._method, self._wrapper = method, wrapper

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._method == getattr(other, "_method", other)

    def __hash__(self) -> int:
        return hash(self._method)

    def __reduce__(self) -> Any:
        return self._method.__reduce__()

    def __repr__(self) -> str:
        return repr(self._method)


class WrappedAttribute:
    """Wraps reading and setting on instances. The class still shows the original descriptor."""

    def __init__(self, original: Any, get: Callable[..., Any], set_: Callable[..., None]) -> None:
        self._original, self._get, self._set = original, get, set_

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._original if instance is None else self._get(self._original.__get__, instance)

    def __set__(self, instance: Any, value: Any) -> None:
        self._set(self._original.__set__, instance, value)

    def __delete__(self, instance: Any) -> None:
        self._original.__delete__(instance)
