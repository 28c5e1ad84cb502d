"""Pytrees of arguments and results, and the checks that two of them agree."""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..exceptions import OperatorError
from ..ir.nodes import TensorSpec

NUMBERS = (bool, int, float, complex)
PLAIN = (*NUMBERS, str, bytes, Enum, NoneType, torch.dtype, torch.device)
"""The leaves that cannot hide a tensor."""
_LEAVES = (Tensor, *NUMBERS)


class Tree:
    """A pytree, flattened: the pattern that later trees in the same role must follow.

    A lone tensor and a flat tuple, which most loops carry, never reach the pytree library.
    """

    def __init__(self, tree: Any, label: str) -> None:
        self.label = label
        self._is_leaf = isinstance(tree, _LEAVES)
        self._is_flat = type(tree) is tuple and all(isinstance(item, _LEAVES) for item in tree)
        self.leaves, self._spec = torch_private.tree_flatten(tree)
        self._types = [_type(leaf) for leaf in self.leaves]
        self._texts = [describe(leaf) for leaf in self.leaves]

    def build(self, leaves: Sequence[Any]) -> Any:
        if self._is_leaf:
            return leaves[0]
        if self._is_flat:
            return tuple(leaves)
        return torch_private.tree_unflatten(leaves, self._spec)

    @cached_property
    def paths(self) -> list[str]:
        return torch_private.leaf_paths(self.build([0] * len(self._types)))

    def names(self, root: str) -> list[str]:
        return [root + path for path in self.paths]

    def match(self, tree: Any, operator: str, label: str, any_dtype: bool = False) -> list[Any]:
        """The leaves of a tree with this one's structure, shapes and dtypes."""
        if self._is_leaf and isinstance(tree, _LEAVES):
            leaves = [tree]
        elif self._is_flat and type(tree) is tuple and self._types == [*map(_type, tree)]:
            return list(tree)
        else:
            leaves = self._leaves_of(tree, operator, label)
        for position, leaf in enumerate(leaves):
            found, expected = _type(leaf), self._types[position]
            if any_dtype and isinstance(leaf, Tensor):
                found = leaf.shape, expected[1]
            if found != expected and not _both_scalars(found, expected):
                path = self.paths[position]
                raise OperatorError(
                    operator,
                    f"{self.label}{path} is {self._texts[position]}, "
                    f"but {label}{path} is {describe(leaf)}",
                )
        return leaves

    def _leaves_of(self, tree: Any, operator: str, label: str) -> list[Any]:
        leaves, spec = torch_private.tree_flatten(tree)
        if spec == self._spec:
            return leaves
        # A list may stand for a tuple, and a dict's keys may come in another order.
        by_path = dict(zip(torch_private.leaf_paths(tree), leaves, strict=True))
        if by_path.keys() == set(self.paths):
            return [by_path[path] for path in self.paths]
        ours = self.build([*map(_Unquoted, self._texts)])
        theirs = torch_private.tree_unflatten([_Unquoted(describe(leaf)) for leaf in leaves], spec)
        raise OperatorError(
            operator, f"{self.label} has the structure {ours!r}, but {label} has {theirs!r}"
        )


class Results:
    """What several iterations or branches return. The first sets the pattern for the others."""

    def __init__(self, operator: str, first_label: str = "") -> None:
        self._operator = operator
        self._first_label = first_label
        self._first: Tree | None = None

    def flatten(self, result: Any, label: str) -> list[Any]:
        if self._first is not None:
            return self._first.match(result, self._operator, label)
        self._first = Tree(result, self._first_label or label)
        leaves, self._first.leaves = self._first.leaves, []
        return leaves

    def build(self, leaves: Sequence[Any]) -> Any:
        assert self._first is not None
        return self._first.build(leaves)


class _Unquoted(str):
    def __repr__(self) -> str:
        return str(self)


def _type(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return "number" if isinstance(leaf, NUMBERS) else type(leaf)


def _both_scalars(one: Any, other: Any) -> bool:
    """A Python number and a tensor with no dimensions may stand for each other."""
    return any(
        a == "number" and isinstance(b, tuple) and not b[0] for a, b in ((one, other), (other, one))
    )


def requires_grad(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return str(TensorSpec(tuple(leaf.shape), (), leaf.dtype, leaf.device))
    if type(leaf).__module__ == "numpy":
        return f"a NumPy {type(leaf).__name__}"
    return "None" if leaf is None else f"a Python {type(leaf).__name__}"


def parameter_names(function: Callable[..., Any], defaults: Sequence[str]) -> list[str]:
    """The names of a function's first parameters, with a default for each one that it lacks."""
    function = inspect.unwrap(function)
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return list(defaults)
    names: list[str] = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{n}]" for n in range(len(defaults))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return [*names, *defaults[len(names) :]][: len(defaults)]


def argument_names(function: Callable[..., Any], arguments: Sequence[Any]) -> list[str]:
    """A name for each leaf of the arguments, after the parameter that takes it."""
    roots = parameter_names(function, [f"arg{n}" for n in range(len(arguments))])
    return [
        root + path
        for root, argument in zip(roots, arguments, strict=True)
        for path in torch_private.leaf_paths(argument)
    ]


def function_name(function: Callable[..., Any], for_a_lambda: str = "<lambda>") -> str:
    function = inspect.unwrap(function)
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return for_a_lambda if name == "<lambda>" else name
