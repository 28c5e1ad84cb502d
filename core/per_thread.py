"""A setting that each thread has for itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    value: T | None = None

    def get(self) -> T | None:
        return self.value

    @contextmanager
    def set_to(self, value: T | None) -> Iterator[None]:
        previous, self.value = self.value, value
        try:
            yield
        finally:
            self.value = previous
