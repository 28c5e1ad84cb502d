"""Asks PyTorch's own operator what it makes of a call, without running any body.

Only Dynamo can tell what a body that never ran would read and return: it follows the bytecode, so
no side effect happens, and its guards notice a closure that was rebound.
"""

import random
import threading
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from ...core.observer import unobserved
from ...core.torch_private import TreeSpec
from .. import torch_private
from . import hop_private, own_operator

_ONE_AT_A_TIME = threading.RLock()
"""A dry run changes settings that all threads share."""


class DryRun(NamedTuple):
    inputs: list[Tensor]
    """The tensors that the operator takes: arguments, and what any body reads."""
    result: Any
    """With placeholders for the tensors that it would compute."""


class DryRunner:
    def __init__(self) -> None:
        self._refused: set[Hashable] = set()
        """Dynamo would trace these calls again each time, which takes a tenth of a second."""
        self.results: dict[Hashable, TreeSpec] = {}
        """What the body of each `while_loop` returned last, for where PyTorch refuses it."""

    def run(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> DryRun | None:
        """None if PyTorch refuses the call."""
        key = running_lines(), *(code_of(arg) for arg in args if callable(arg))
        if key in self._refused:
            return None
        inputs: list[Any] = []
        state = random.getstate()  # Dynamo draws a body's Python random numbers in advance.
        try:
            with (
                _ONE_AT_A_TIME,
                unobserved(),
                torch_private.dispatch_modes_removed(),
                hop_private.keeping_distribution_checks(),
                hop_private.ignoring_prints(),
                own_operator.as_without_gradwalk(only_inputs=inputs.extend),
            ):
                result = operator(*args, **kwargs)
        except Exception:
            self._refused.add(key)
            return None
        finally:
            random.setstate(state)
        return DryRun([item for item in inputs if isinstance(item, Tensor)], result)


def running_lines() -> Hashable:
    """Equal whenever the same lines have led to the caller."""
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))


def code_of(function: Any) -> Hashable:
    """Equal for the functions that one `def` or `lambda` makes."""
    return getattr(function, "__code__", type(function))
