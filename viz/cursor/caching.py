"""A cache that lets go of a recording, as a rerun must."""

import weakref
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from ...tracer.recording import Recording

F = TypeVar("F", bound=Callable[..., Any])


def per_recording(size: int) -> Callable[[F], F]:
    """As `lru_cache`, for a function whose first argument is a recording."""

    def decorate(function: F) -> F:
        caches: weakref.WeakKeyDictionary[Recording, Callable[..., Any]]
        caches = weakref.WeakKeyDictionary()

        @wraps(function)
        def cached(recording: Recording, *arguments: Any) -> Any:
            if recording not in caches:
                weak = weakref.ref(recording)
                caches[recording] = lru_cache(size)(lambda *given: function(weak(), *given))
            return caches[recording](*arguments)

        return cast(F, cached)

    return decorate
