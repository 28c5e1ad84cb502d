"""Prints a block as Python-like text."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .control import ControlOp
from .nodes import Block, Node, Var
from .ops import Constant, Pullback

_INDENT = "    "


def to_text(block: Block, forward: Block | None = None) -> str:
    """Values keep the names that they have in `forward`, so that related graphs read together."""
    printer = _Printer(forward_names(forward or block))
    printer.function(block, {}, "")
    return "\n".join(printer.lines)


def forward_names(block: Block) -> dict[Var, str]:
    """A name for each value of a forward graph. A capture has the name that it has outside."""
    names: dict[Var, str] = {}
    used: set[str] = set()

    def name(values: Sequence[Var], default: str) -> None:
        for value in values:
            if value not in names:
                names[value] = _unused(value.name, used) if value.name else _numbered(default, used)

    def visit(block: Block) -> None:
        name(block.inputs, "x")
        for node in block.nodes:
            if isinstance(node.op, ControlOp):
                for inner in node.blocks:
                    captures = node.op.split(inner.inputs).captures
                    same = [*zip(reversed(captures), reversed(node.args), strict=False)]
                    if node.op.tests and inner is not node.blocks[0]:
                        same += zip(inner.inputs, node.blocks[0].inputs, strict=True)
                    names.update({a: names[b] for a, b in same})
                    visit(inner)
            name(node.outputs, "t")

    visit(block)
    return names


def _typed(name: str, value: Var) -> str:
    return name if value.type in ("frame", "stack") else f"{name}: {value.type}"


def _unused(name: str, used: set[str]) -> str:
    if name in used:
        return _numbered(f"{name}_", used, 2)
    used.add(name)
    return name


def _numbered(prefix: str, used: set[str], start: int = 0) -> str:
    number = start
    while f"{prefix}{number}" in used:
        number += 1
    return _unused(f"{prefix}{number}", used)


class _Printer:
    def __init__(self, names: dict[Var, str]) -> None:
        self.forward = names
        self.lines: list[str] = []

    def function(self, block: Block, outer: dict[Var, str], indent: str, name: str = "") -> None:
        scope = _BlockNames(self.forward)
        scope.names = {value: outer[value] for value in block.inputs if value in outer}
        scope.used.update(scope.names.values())
        for value in block.inputs:
            if value not in scope.names:
                scope.define(value)
        inputs = ", ".join(_typed(scope.names[value], value) for value in block.inputs)
        self.line(f"{indent}def {name or block.name}({inputs}):", block.note)
        for node in block.nodes:
            self.node(node, scope, indent + _INDENT)
        self.line(f"{indent}{_INDENT}return {scope.listed(block.outputs) or '()'}")

    def line(self, text: str, *comments: Any) -> None:
        comment = ", ".join(str(each) for each in comments if each)
        self.lines.append(f"{text}  # {comment}" if comment else text)

    def node(self, node: Node, scope: "_BlockNames", indent: str) -> None:
        if isinstance(node.op, Pullback):
            return self.pullback(node, scope, indent)
        arguments = []
        for block in node.blocks:
            arguments.append(_unused(block.name, scope.used))
            self.function(block, scope.names, indent, arguments[-1])
        if isinstance(node.op, ControlOp):
            selector, rest = node.args[: node.op.selectors], node.args[node.op.selectors :]
            groups = {k: list(group) for k, group in node.op.split(rest)._asdict().items() if group}
            arguments[:0] = map(scope.text, selector)
            keywords = groups | node.op.settings()
        else:
            arguments += map(scope.text, node.args)
            keywords = node.kwargs
        if isinstance(node.op, Constant) and node.op.tensor is not None:
            arguments.append(repr(node.op.tensor.tolist()) if node.op.tensor.numel() < 9 else "...")
        arguments += [f"{key}={scope.text(item)}" for key, item in keywords.items()]
        call = f"{node.op.name}({', '.join(arguments)})"
        targets = ", ".join(map(scope.define, node.outputs))
        if len(node.outputs) == 1:
            targets = _typed(targets, node.outputs[0])
        text = f"{indent}{targets} = {call}" if targets else indent + call
        self.line(text, node.no_grad and "no_grad", None if node.origin else node.site)

    def pullback(self, node: Node, scope: "_BlockNames", indent: str) -> None:
        """Its formula is written in place, under a heading."""
        assert node.origin
        block, origin = node.blocks[0], node.origin
        results = ", ".join(self.forward.get(value, "_") for value in origin.outputs)
        place = f" at {origin.site}" if origin.site else ""
        self.line(f"{indent}# backward of {results} = {origin.op.name}{place}")
        known: dict[Any, Any] = dict(zip(block.inputs, node.args, strict=True))
        for inner, output in zip(block.outputs, node.outputs, strict=True):
            known.setdefault(inner, output)
        for each in block.nodes:
            outputs = [known.setdefault(value, Var(value.type)) for value in each.outputs]
            args, kwargs = each.arguments(known.__getitem__)
            self.node(Node(each.op, args, outputs, kwargs, origin=origin), scope, indent)
        for inner, output in zip(block.outputs, node.outputs, strict=True):
            if known[inner] is not output or inner is None:
                source = scope.text(known[inner] if inner else None)
                self.line(f"{indent}{scope.define(output)} = {source}")


class _BlockNames:
    """The names inside one block."""

    def __init__(self, forward: dict[Var, str]) -> None:
        self.forward = forward
        self.names: dict[Var, str] = {}
        self.used = set(forward.values())

    def define(self, value: Var) -> str:
        if value in self.forward:
            name = self.forward[value]
        elif primal := value.primal:
            known = self.names.get(primal) or self.forward.get(primal)
            name = _unused(f"d_{known or primal.name or 'y'}", self.used)
        else:
            name = _unused(value.name, self.used) if value.name else _numbered("u", self.used)
        self.names[value] = name
        return name

    def text(self, item: Any) -> str:
        if isinstance(item, Var):
            return self.names[item]
        if isinstance(item, list):
            return f"[{self.listed(item)}]"
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format | torch.device):
            return str(item).removeprefix("torch.")
        if type(item) is int and item == sys.maxsize:
            return "end"
        return "generator" if isinstance(item, torch.Generator) else repr(item)

    def listed(self, items: Sequence[Any]) -> str:
        return ", ".join(map(self.text, items))
