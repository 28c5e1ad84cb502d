"""Compiles a block to a straight-line Python function that returns a tuple."""

from collections.abc import Sequence
from typing import Any

from .nodes import Block, Function, Node, Var
from .ops import ACCUMULATE, Aten, Pullback

_FILE = "<gradwalk block>"


def compiled(block: Block) -> Function:
    if "code" not in block.cache:
        block.cache["code"] = _CodeWriter().function(block)
    return block.cache["code"]


def node_function(node: Node) -> Function:
    if isinstance(node.op, Aten):
        return node.op.for_any_strides(node.args)
    return node.op.function([compiled(block) for block in node.blocks])


class _CodeWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.nodes: dict[int, Node] = {}
        """The node that each line belongs to, for errors."""
        self.globals: dict[str, Any] = {"blame": self.blame}
        self.variables = 0

    def function(self, block: Block) -> Function:
        names: dict[Var, str] = {}
        self.lines += [f"def block({self.define(block.inputs, names)}):", " try:"]
        last_use = {value: node for node in block.nodes for value in node.inputs}
        for value in filter(None, block.outputs):
            last_use.pop(value, None)
        for node in block.nodes:
            start = len(self.lines)
            self.node(node, names, "  ")
            self.nodes.update(dict.fromkeys(range(start + 1, len(self.lines) + 1), node))
            if dead := {names[v] for v in node.inputs if last_use.get(v) is node}:
                self.lines.append(f"  del {', '.join(sorted(dead))}")
        self.lines.append(f"  return ({self.listed(block.outputs, names)})")
        self.lines += [" except Exception as error:", "  blame(error)", "  raise"]
        exec(compile("\n".join(self.lines), _FILE, "exec"), self.globals)
        return self.globals["block"]

    def blame(self, error: Exception) -> None:
        node = self.nodes.get(error.__traceback__.tb_lineno) if error.__traceback__ else None
        if node and node.site:
            what = f"the backward of {node.origin.op.name}" if node.origin else node.op.name
            error.add_note(f"in {what} at {node.site}")

    def define(self, values: Sequence[Var], names: dict[Var, str]) -> str:
        for value in values:
            names[value] = f"v{self.variables}"
            self.variables += 1
        return self.listed(values, names)

    def listed(self, items: Sequence[Any], names: dict[Var, str], suffix: str = "") -> str:
        return "".join(f"{self.expression(item, names, suffix)}, " for item in items)

    def expression(self, item: Any, names: dict[Var, str], suffix: str = "") -> str:
        if isinstance(item, Var):
            return names[item] + (suffix if item.differentiable else "")
        if isinstance(item, list):
            return f"[{self.listed(item, names, suffix)}]"
        if item is None or type(item) in (int, bool):
            return repr(item)
        name = f"c{len(self.globals)}"
        self.globals[name] = item
        return name

    def node(self, node: Node, names: dict[Var, str], indent: str) -> None:
        if isinstance(node.op, Pullback) and len(node.op.given) == 1:
            return self.pullback(node, names, indent)
        if node.op is ACCUMULATE:
            a, b = (names[value] for value in node.args)
            call = f"{b} if {a} is None else {a} if {b} is None else {a} + {b}"
        else:
            suffix = ".detach()" if node.no_grad else ""
            keywords = (f"{k}={self.expression(v, names, suffix)}" for k, v in node.kwargs.items())
            arguments = self.listed(node.args, names, suffix) + ", ".join(keywords)
            call = f"{self.expression(node_function(node), names)}({arguments})"
        targets = self.define(node.outputs, names)
        targets = targets if node.op.returns_sequence else targets.removesuffix(", ")
        self.lines.append(f"{indent}{targets} = {call}" if targets else f"{indent}{call}")

    def pullback(self, node: Node, names: dict[Var, str], indent: str) -> None:
        """The usual case, one cotangent, is written in place."""
        (block,) = node.blocks
        inner = {v: self.expression(a, names) for v, a in zip(block.inputs, node.args, strict=True)}
        self.lines.append(f"{indent}if {inner[block.inputs[0]]} is not None:")
        for each in block.nodes:
            self.node(each, inner, indent + " ")
        self.define(node.outputs, names)
        for value, result in zip(node.outputs, block.outputs, strict=True):
            self.lines.append(f"{indent} {names[value]} = {self.expression(result, inner)}")
        if made := [inner[value] for each in block.nodes for value in each.outputs]:
            self.lines.append(f"{indent} del {', '.join(made)}")
        self.lines.append(f"{indent}else: {' = '.join(names[v] for v in node.outputs)} = None")
