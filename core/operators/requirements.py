"""The checks of arguments that several operators share."""

from typing import Any

from torch import Tensor

from ..exceptions import OperatorError
from ..taping.pytrees import describe


def require_callable(operator: str, **functions: Any) -> None:
    for label, function in functions.items():
        if not callable(function):
            raise OperatorError(operator, f"{label} must be callable, but is {describe(function)}")


def require_bool(operator: str, label: str, flag: Any) -> None:
    if not isinstance(flag, bool):
        raise OperatorError(operator, f"{label} must be a bool, but is {describe(flag)}")


def require_sequence(operator: str, label: str, items: Any) -> None:
    if not isinstance(items, tuple | list):
        raise OperatorError(operator, f"{label} must be a tuple or list, but is {describe(items)}")


def require_scalar(operator: str, label: str, selector: Any) -> Any:
    if selector.numel() == 1 if isinstance(selector, Tensor) else isinstance(selector, int | float):
        return selector
    raise OperatorError(
        operator,
        f"{label} must be a number or a tensor of one element, but is {describe(selector)}",
    )
