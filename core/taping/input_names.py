"""Finds the user's names for the inputs of a block."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from ..ir.control import ControlOp
from ..ir.nodes import Block, Var
from ..torch_private import tree_flatten
from .handler import Body
from .pytrees import argument_names
from .tape import Tape


def name_inputs(block: Block, body: Body | None, tape: Tape) -> None:
    if body:
        known = {id(item): name for name, item in reversed(list(_named_tensors(body)))}
        captures = [known.get(id(tensor), "") for tensor in tape.captures.tensors]
        for value, name in zip(block.inputs, body.parameters() + captures, strict=True):
            value.name = name
    unnamed = {value for value in block.inputs if not value.name}
    for node in block.nodes:
        if isinstance(node.op, ControlOp):
            groups = node.op.split(node.args[node.op.selectors :])
            suffixes = ["_init"] * len(groups.carries) + ["_all"] * len(groups.xs)
            for inner in reversed(node.blocks):
                pairs = zip(node.args[node.op.selectors :], inner.inputs, strict=True)
                for position, (outer, value) in enumerate(pairs):
                    if isinstance(outer, Var) and outer in unnamed and value.name:
                        outer.name = value.name + "".join(suffixes[position : position + 1])
            if node.op.selectors and node.args[0] in unnamed:
                node.args[0].name = node.args[0].name or "selector"


def _named_tensors(body: Body) -> Iterator[tuple[str, Tensor]]:
    arguments = [*[()] * body.operands_from, *body.operands]
    leaves, _ = tree_flatten(arguments)
    pending = [*zip(argument_names(body.source, arguments), leaves, strict=True)]
    source = inspect.unwrap(body.source)
    pending += [("", source), ("", getattr(source, "__self__", None)), *variables(source)]
    for name, item in pending:
        if isinstance(item, Tensor):
            yield name, item
        elif isinstance(item, nn.Module):
            yield from item.named_parameters(name)
            yield from item.named_buffers(name)


def variables(function: Any) -> list[tuple[str, Any]]:
    """The closure's variables and the globals that a function mentions."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return []
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    codes = [function.__code__]
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, CodeType)]
        found += [(name, function.__globals__.get(name)) for name in code.co_names]
    return found
