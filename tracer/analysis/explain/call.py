"""One step's arguments, as they bear on one of its outputs."""

from typing import Any, NamedTuple

from ... import query
from ...store import Store

_LIST_OPERATORS = ("aten._foreach_", "aten._fused_", "aten._amp_foreach_")


class TensorArgument(NamedTuple):
    value: int


class ProcessGroup(NamedTuple):
    rank: int
    """Of the recorded process within the group."""


_ENCODED = {"float": float, "complex": complex, "rank": ProcessGroup, "torch": str}


class Producer:
    """The step that made `value`. Of an operator over lists, only that value's share is seen."""

    def __init__(self, recording: Store, value: int) -> None:
        self.recording, self.value = recording, value
        step = recording.producer(value)
        self.op, raw = recording.op(step), recording.arguments(step)
        self.family, self.type = query.family(self.op), recording.type(value)
        self.shape = self.type.shape
        self.inputs, outputs, _ = query.operands(recording, step)
        self.slot = outputs.index(value) if value in outputs else 0
        if is_over_lists := self.op.startswith(_LIST_OPERATORS):
            raw = {name: self._share(item) for name, item in raw.items()}
        self.arguments = {name: self._decode(item) for name, item in raw.items()}
        if self.arguments.pop("out", None) or is_over_lists:
            self.inputs = [value for name in self.arguments for value in self.values_in(name)]
        named = self.arguments.items()
        self.tensors = {name: item.value for name, item in named if type(item) is TensorArgument}

    def get(self, name: str, default: Any = None) -> Any:
        found = self.arguments.get(name)
        return default if found is None else found

    def values_in(self, name: str) -> list[int]:
        """Of an argument, which may be a list of lists."""
        pending = [self.arguments[name]]
        for item in pending:
            pending += item if isinstance(item, list) else ()
        return [item.value for item in pending if isinstance(item, TensorArgument)]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.recording.type(self.arguments[name].value).shape

    def _share(self, item: Any) -> Any:
        return item[self.slot % len(item)] if isinstance(item, list) and item else item

    def _decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self._decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        if "tensor" in item:
            return TensorArgument(self.inputs[item["tensor"]])
        return next((make(item[key]) for key, make in _ENCODED.items() if key in item), None)
