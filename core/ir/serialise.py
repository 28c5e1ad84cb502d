"""A traced graph's block as plain data, fit for JSON, and back. Values go by number."""

from dataclasses import asdict
from functools import reduce
from typing import Any

import torch

from ..exceptions import CaptureError, UserSite
from .control import ControlOp
from .nodes import Block, Node, Op, TensorSpec, Var
from .ops import STRAIGHT_THROUGH, Aten, Constant, OnCopy, Scatter, aten_op, on_copy

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def to_data(block: Block) -> dict[str, Any]:
    numbers: dict[Var, int] = {}

    def define(value: Var) -> dict[str, Any]:
        numbers[value] = len(numbers)
        kind = value.type if isinstance(value.type, str) else [*map(encode, value.type)]
        return {"value": numbers[value], "name": value.name, "type": kind}

    def encode(item: Any) -> Any:
        return _encode(item, numbers)

    def node(node: Node) -> dict[str, Any]:
        return {
            "op": _op_to_data(node.op),
            "args": encode(node.args),
            "kwargs": {name: encode(item) for name, item in node.kwargs.items()},
            "blocks": [*map(to_data, node.blocks)],
            "outputs": [*map(define, node.outputs)],
            "site": node.site and list(node.site),
            "no_grad": node.no_grad,
        }

    return {
        "name": block.name,
        "inputs": [*map(define, block.inputs)],
        "nodes": [*map(node, block.nodes)],
        "outputs": encode(block.outputs),
    }


def from_data(data: dict[str, Any]) -> Block:
    values: dict[int, Var] = {}

    def define(item: dict[str, Any]) -> Var:
        kind = _decode(item["type"], values)
        if not isinstance(kind, str):
            kind = TensorSpec(tuple(kind[0]), tuple(kind[1]), kind[2], kind[3])
        values[item["value"]] = Var(kind, item["name"])
        return values[item["value"]]

    def node(item: dict[str, Any]) -> Node:
        kwargs = {name: _decode(each, values) for name, each in item["kwargs"].items()}
        if not all(name.isidentifier() for name in kwargs):
            raise ValueError(f"{list(kwargs)} are not all names of arguments")
        op, args = _op_from_data(item["op"]), _decode(item["args"], values)
        outputs, blocks = [*map(define, item["outputs"])], [*map(from_data, item["blocks"])]
        site = item["site"] and UserSite(*item["site"])
        return Node(op, args, outputs, kwargs, blocks, site, item["no_grad"])

    inputs, nodes = [*map(define, data["inputs"])], [*map(node, data["nodes"])]
    return Block(data["name"], inputs, nodes, _decode(data["outputs"], values))


def _encode(item: Any, numbers: dict[Var, int]) -> Any:
    if isinstance(item, Var):
        return {"value": numbers[item]}
    if isinstance(item, list | tuple):
        return [_encode(each, numbers) for each in item]
    if isinstance(item, _TORCH_CONSTANTS):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, float | complex | torch.device):
        return {type(item).__name__: str(item)}
    if item is None or isinstance(item, int | str):
        return item
    raise CaptureError(f"a {type(item).__name__} is not plain data")


def _decode(item: Any, values: dict[int, Var]) -> Any:
    if isinstance(item, list):
        return [_decode(each, values) for each in item]
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "torch" and isinstance(found := vars(torch).get(content), _TORCH_CONSTANTS):
        return found
    readers = {"value": values.get, "float": float, "complex": complex, "device": torch.device}
    return readers[kind](content)


def _op_to_data(op: Op) -> dict[str, Any]:
    if isinstance(op, Aten):
        return {"kind": "on_copy" if isinstance(op, OnCopy) else "aten", "name": str(op.overload)}
    if isinstance(op, Scatter):
        return {"kind": "scatter", "name": str(op.view.overload), "position": op.position}
    if op is STRAIGHT_THROUGH:
        return {"kind": op.name}
    if isinstance(op, ControlOp):
        return {"kind": "operator", "name": op.name, "settings": asdict(op)}
    if isinstance(op, Constant) and (tensor := op.tensor) is not None:
        content = [tensor.flatten().tolist(), tensor.shape, tensor.dtype, tensor.device]
        return {"kind": "constant", "tensor": _encode(content, {})}
    raise CaptureError(f"{op.name} is not plain data: keep the traced graph, and differentiate it")


def _op_from_data(data: dict[str, Any]) -> Op:
    if data["kind"] == STRAIGHT_THROUGH.name:
        return STRAIGHT_THROUGH
    if data["kind"] == "constant":
        elements, shape, dtype, device = _decode(data["tensor"], {})
        return Constant(torch.tensor(elements, dtype=dtype, device=device).reshape(shape))
    if data["kind"] == "operator":
        classes: list[Any] = [ControlOp]
        for each in classes:
            classes += each.__subclasses__()
        by_name = {vars(each).get("name"): each for each in classes}
        return by_name[data["name"]](**data["settings"])
    overload: Any = reduce(getattr, data["name"].split("."), torch.ops)
    if data["kind"] == "scatter":
        return Scatter(aten_op(overload), data["position"])
    return {"aten": aten_op, "on_copy": on_copy}[data["kind"]](overload)
