"""The operations that are not control flow: ATen's, and the few that core adds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..torch_private import OpOverload, aten
from .nodes import Function, Mask, Op, TensorSpec, Var

# Python's own bindings are a microsecond or two faster than a call by schema.
_BINDINGS: dict[OpOverload, Function] = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for overload, names in {
        "default": "addmm bmm detach exp mm neg relu sigmoid t tanh unsqueeze",
        "Tensor": "add div mul sub",
        "Scalar": "gt lt",
        "int": "select transpose",
        "dim_IntList": "sum",
    }.items()
    for name in names.split()
}

# A graph may be given tensors with other strides than those that it was taped on.
_FOR_ANY_STRIDES: dict[OpOverload, Function] = {
    aten.view.default: torch.reshape,
    torch_private.ITEM: Tensor.item,
    torch_private.UNSAFE_VIEW: torch.reshape,
    torch_private.RESHAPE_ALIAS: lambda x, shape, _strides: x.reshape(shape),
    aten.view_as_real.default: lambda x: torch.view_as_real(x.resolve_conj()),
    aten.view_as_complex.default: lambda x: torch.view_as_complex(x.resolve_neg().contiguous()),
}

# How the names of PyTorch's inner kernels begin. Its public operators take any strides.
_KERNELS = ("_", "native_", "mkldnn_", "cudnn_", "miopen_")

# These update the running statistics, and their schemas do not say so.
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


def kernel_of(overload: OpOverload) -> Function:
    return _BINDINGS.get(overload) or torch_private.kernel(overload)


class Aten(Op):
    """One overload of an ATen operator. `aten_op` makes each once."""

    def __init__(self, overload: OpOverload) -> None:
        schema = torch_private.schema(overload)
        self.overload = overload
        self.name = schema.name.removeprefix("aten::").replace("::", ".")
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.repeatable = not (self.is_random or self.name in BATCH_NORMS)
        self._is_kernel = (
            self.name.startswith(_KERNELS) or "_backward" in self.name or "." in self.name
        ) and not (overload.is_view or torch.Tag.pointwise in overload.tags)
        self.has_effect = self.is_random or not schema.returns
        self.returns_sequence = len(schema.returns) > 1 or any(
            isinstance(result.type, torch.ListType) for result in schema.returns
        )

    def function(self, blocks: Sequence[Function] = ()) -> Function:
        return _FOR_ANY_STRIDES.get(self.overload) or kernel_of(self.overload)

    def for_any_strides(self, args: Sequence[Any]) -> Function:
        """The function, for a node that was taped with these arguments.

        PyTorch calls `contiguous()` before an inner kernel. If the taped tensor was contiguous
        already, that ran no operator and is not in the graph. So the taped layout is restored.
        """
        kernel = self.function()
        if not self._is_kernel or self.overload in _FOR_ANY_STRIDES:
            return kernel
        layouts = [
            (position, _in_layout(arg.type.strides))
            for position, arg in enumerate(args)
            if isinstance(arg, Var) and isinstance(arg.type, TensorSpec)
        ]
        if layouts and "_backward" in self.name:
            layouts[0] = layouts[0][0], Tensor.contiguous  # as the cotangent was when taped

        def run(*given: Any, **kwargs: Any) -> Any:
            laid_out = list(given)
            for position, lay_out in layouts:
                laid_out[position] = lay_out(given[position])
            return kernel(*laid_out, **kwargs)

        return run


class OnCopy(Aten):
    """An in-place operator that writes to a copy, so that the old value lives on."""

    def __init__(self, overload: OpOverload) -> None:
        super().__init__(overload)
        self.name = self.name.removesuffix("_")

    def function(self, blocks: Sequence[Function] = ()) -> Function:
        return lambda target, *args, **kwargs: self.overload(target.clone(), *args, **kwargs)


aten_op = cache(Aten)
on_copy = cache(OnCopy)


@dataclass(frozen=True)
class Scatter(Op):
    """`scatter(base, part, *args)` is `base` after `view(base, *args)` was set to `part`."""

    view: Aten
    position: int
    """Which of the views, if the operator gives several."""

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"{self.view.name}_scatter"

    def part_of(self, base: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        views = self.view.function()(base, *args, **kwargs)
        return views[self.position] if self.view.returns_sequence else views

    def function(self, blocks: Sequence[Function] = ()) -> Function:
        def scatter(base: Tensor, part: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            result = base.clone(memory_format=torch.contiguous_format)
            self.part_of(result, *args, **kwargs).copy_(part)
            return result

        return scatter


class Constant(Op):
    """A literal such as `torch.tensor([1.0, 2.0])`. A direct call does not keep its elements."""

    name = "constant"

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor
        self.repeatable = tensor is not None

    def function(self, blocks: Sequence[Function] = ()) -> Function:
        assert self.tensor is not None
        return self.tensor.clone


class Pullback(Op):
    """The backward of one ATen node. It takes the cotangents, then what its formula reads.

    Any cotangent may be None when it runs, so it has a block for each pattern of present ones, the
    full pattern first. With none present it is skipped: zeros could turn an inf into a NaN.
    """

    name = "pullback"
    returns_sequence = True

    def __init__(
        self, patterns: Sequence[Mask], given: Sequence[int], handed: Sequence[int]
    ) -> None:
        self.patterns = patterns
        self.given = given
        """The forward node's outputs whose cotangents it takes."""
        self.handed = handed
        """The forward node's inputs whose gradients it gives."""

    def function(self, blocks: Sequence[Function]) -> Function:
        formulas = dict(zip(self.patterns, blocks, strict=True))

        def pullback(*args: Any) -> Sequence[Tensor | None]:
            present = tuple(each is not None for each in args[: len(self.given)])
            return formulas.get(present, blocks[0])(*args) if any(present) else nothing

        nothing = [None] * len(self.handed)
        return pullback


@dataclass(frozen=True)
class Primitive(Op):
    """A plain Python function. Most keep the books of gradients and residuals."""

    name: str
    call: Function
    returns_sequence: bool = False
    repeatable: bool = False

    def function(self, blocks: Sequence[Function] = ()) -> Function:
        return self.call


def accumulate(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if total is None:
        return gradient
    return total if gradient is None else total + gradient


def _in_layout(strides: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """A function that lays a tensor out in memory in the order that these strides have."""
    order = sorted(range(len(strides)), key=lambda dim: -(strides[dim] or math.inf))
    inverse = [*map(order.index, range(len(order)))]
    return lambda x: x if x.stride() == strides else x.permute(order).contiguous().permute(inverse)


def _straight_through(old: Tensor, new: Tensor) -> Tensor:
    """The elements of `new` with the gradient of `old`, as a write with gradients off leaves."""
    result = old.clone()
    with torch.no_grad():
        return result.copy_(new)


def _push(stack: list[Any], frame: Any) -> list[Any]:
    stack.append(frame)
    return stack


def _pop(stack: list[Any] | None) -> tuple[Any, Any]:
    return stack, stack.pop() if stack else None


def _zeros_if_none(cotangent: Tensor | None, shape: list[int], **options: Any) -> Tensor:
    return torch.zeros(shape, **options) if cotangent is None else cotangent


class PackedFrame(tuple[Any, ...]):
    """A frame: the residuals of one iteration or branch."""

    __slots__ = ()
    active: Mask
    """Which of them need a gradient."""


@cache
def pack(active: Mask) -> Primitive:
    kind = type("PackedFrame", (PackedFrame,), {"active": active, "__slots__": ()})
    return Primitive("pack", lambda *residuals: kind(residuals))


@cache
def unpack(count: int) -> Primitive:
    return Primitive("unpack", lambda frame: frame or [None] * count, returns_sequence=True)


ACCUMULATE = Primitive("accumulate", accumulate)
STRAIGHT_THROUGH = Primitive("straight_through", _straight_through, repeatable=True)
ZEROS_IF_NONE = Primitive("zeros_if_none", _zeros_if_none)
NEW_STACK = Primitive("new_stack", list)
COPY_STACK = Primitive("copy_stack", lambda stack: stack and list(stack))
PUSH = Primitive("push", _push)
POP = Primitive("pop", _pop, returns_sequence=True)
NOT_EMPTY = Primitive("not_empty", bool)
PYTHON = Primitive("python", lambda: None)
"""In the graph of a direct call, it stands for a result that Python computed without tensors."""
