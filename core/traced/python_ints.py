"""In a trace, tensors stand for the Python ints that operators carry."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MARK = "stands_for_a_python_int"
_OUT_OF_PLACE = {
    f"{name}_": name for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")
} | {
    f"__i{name}__": f"__{name}__"
    for name in ("floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
}


def int_tensor(number: int) -> Tensor:
    tensor = torch.full((), number)
    setattr(tensor, _MARK, True)
    return tensor


class IntsAreImmutable(TorchFunctionMode):
    """`i += 1` makes a new value of such a tensor, and of what is computed from such alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _OUT_OF_PLACE.get(getattr(func, "__name__", ""))
        if name and hasattr(args[0], _MARK):
            func = getattr(Tensor, name)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.ndim:
            marks = [hasattr(arg, _MARK) for arg in args if isinstance(arg, Tensor)]
            if marks and all(marks):
                setattr(result, _MARK, True)
        return result
