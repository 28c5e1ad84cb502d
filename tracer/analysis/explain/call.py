"""One step's arguments, as they bear on one of its outputs."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from ..flow import Flow, family

_LIST_OPERATORS = ("aten._foreach_", "aten._fused_", "aten._amp_foreach_")


class Tensor(NamedTuple):
    """An argument that is a value of the recording."""

    value: int


@lru_cache(maxsize=4096)
def _parse(text: str) -> dict[str, Any]:
    return json.loads(text or "{}")


class Call:
    """The step that made `value`. Of an operator over lists, only that value's share is seen."""

    def __init__(self, flow: Flow, value: int) -> None:
        self.flow = flow
        self.value = value
        self.step = flow.producer(value)
        op = flow.op(self.step)
        self.family = family(op)
        self.shape = flow.type(value).shape
        self.inputs = flow.inputs(self.step)
        outputs = flow.outputs(self.step)
        self.slot = outputs.index(value) if value in outputs else 0
        raw = _parse(flow.recording.text(flow.steps.arguments[self.step]))
        if op.startswith(_LIST_OPERATORS):
            raw = {name: self._share(item) for name, item in raw.items()}
        self.arguments = {name: self._decode(item) for name, item in raw.items()}
        if self.arguments.pop("out", None) or op.startswith(_LIST_OPERATORS):
            lists = [item for item in self.arguments.values() if isinstance(item, list)]
            listed = [part.value for item in lists for part in item if isinstance(part, Tensor)]
            self.inputs = [*self.tensors().values(), *listed]

    def get(self, name: str, default: Any = None) -> Any:
        found = self.arguments.get(name)
        return default if found is None else found

    def tensors(self) -> dict[str, int]:
        return {name: a.value for name, a in self.arguments.items() if isinstance(a, Tensor)}

    def count_tensors(self, name: str) -> int:
        """In an argument, which may be a list of lists."""
        pending = [self.arguments[name]]
        for item in pending:
            pending += item if isinstance(item, list) else ()
        return sum(isinstance(item, Tensor) for item in pending)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.flow.type(self.arguments[name].value).shape

    def _share(self, item: Any) -> Any:
        return item[self.slot % len(item)] if isinstance(item, list) and item else item

    def _decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self._decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        if "tensor" in item:
            return Tensor(self.inputs[item["tensor"]])
        if "float" in item:
            return float(item["float"])
        return complex(item["complex"]) if "complex" in item else item.get("torch")
