"""Keeps the tap away from the making of a tensor subclass's instance.

PyTorch runs an operator, and then gives its result a Python object of the subclass. That fails if
the result has one already, as it does after passing through the tap.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ... import tap_private, torch_private
from ...patches import Patch
from ...tap_private import untapped
from .descriptors import WrappedMethod


def install(undo: ExitStack, on_detach: Callable[[Tensor, Tensor], None]) -> None:
    """`on_detach` is told of a tensor and the detached instance that was made of it."""
    new, make_subclass = Tensor.__new__, Patch.MAKE_SUBCLASS.original()

    def construct(cls: type[Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if cls is Tensor:
            return new(cls, *args, **kwargs)
        if any(isinstance(item, Tensor) for item in (*args, *kwargs.values())):
            return untapped(new, cls, *args, **kwargs)
        # In two parts, so that the recording has the step that made the elements.
        return untapped(make_subclass, cls, new(Tensor, *args, **kwargs))

    def adopt(*args: Any, **kwargs: Any) -> Tensor:
        result = untapped(make_subclass, *args, **kwargs)
        on_detach(args[1] if len(args) > 1 else kwargs["data"], result)
        return result

    Patch.NEW.set(undo, _WhileTapped(new, construct))
    Patch.MAKE_SUBCLASS.set(undo, _WhileTapped(make_subclass, adopt))
    Patch.AS_SUBCLASS.set(undo, WrappedMethod(untapped, Tensor.as_subclass))


class _WhileTapped:
    """A static method. Dynamo gets the original, whose identity it remembers for good."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = original, wrapper

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if tap_private.is_open() and not torch_private.is_dynamos(sys._getframe(1)):
            return self._wrapper
        return self._original
