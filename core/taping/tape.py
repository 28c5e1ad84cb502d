"""Watches a body run on real tensors, and notes each ATen call on a tape.

This runs for every operator of every iteration, so a tape is only tuples. Equal tapes share one
block, which `rewrite.py` builds once. A tensor is noted as its *slot*: parameters and results count
up from 0, and captures count down from -1.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..exceptions import CaptureError, OperatorError, UserSite
from ..ir.nodes import TensorSpec
from ..ir.ops import BATCH_NORMS, kernel_of
from ..torch_private import OpOverload, aten

GRAD_ON, GRAD_OFF, IN_CUSTOM_FUNCTION, IN_BACKWARD = range(4)
WRITE_IN_A_TEST = "a loop's test writes to a tensor that requires a gradient"
_INDEX_POSITION = {aten.select.int: 2, aten.select_backward.default: 3}


class Overload:
    """What the schema and tags of an ATen overload say, looked up once."""

    def __init__(self, overload: OpOverload) -> None:
        schema, tags = torch_private.schema(overload), overload.tags
        self.overload = overload
        self.kernel = kernel_of(overload)
        self.written = [
            position
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.is_batch_norm = schema.name.removeprefix("aten::") in BATCH_NORMS
        self.changes_shape = torch.Tag.inplace_view in tags and bool(self.written)
        self.is_literal = overload is aten.lift_fresh.default
        self.is_profilers = overload.namespace == "profiler"
        self.is_item = overload is torch_private.ITEM
        self.index_position = _INDEX_POSITION.get(overload)
        self.reads_values = torch.Tag.data_dependent_output in tags
        self.shape_varies = (
            torch.Tag.dynamic_output_shape in tags
            or self.is_literal
            or overload.namespace != "aten"
        )
        self.is_plain = not (
            self.changes_shape or self.is_item or self.index_position or self.shape_varies
        )


class TapeEntry(NamedTuple):
    """The layout of the plain tuples on a tape."""

    op: Any
    """An `Overload`, or a nested call."""
    args: tuple[Any, ...]
    """A slot for each tensor; `(type, value)` for anything else."""
    kwargs: tuple[tuple[str, Any], ...]
    grad_mode: int
    results: int
    site: UserSite | None
    detail: Any
    """The type before a change of shape in place, or the shapes of results that may vary."""


def constant(item: Any, encode: Callable[[Any], Any]) -> tuple[type, Any]:
    """A key that tells 1 from 1.0 and True, 0.0 from -0.0, and takes NaN to equal itself."""
    kind = type(item)
    if kind is float or kind is complex:
        return kind, repr(item)
    if kind is not int and isinstance(item, (list, tuple)):
        return list, tuple(map(encode, item))
    return kind, item


def decode(item: Any, lookup: Callable[[int], Any]) -> Any:
    if type(item) is int:
        return lookup(item)
    kind, value = item
    if kind is list:
        return [decode(each, lookup) for each in value]
    return kind(value) if kind is float or kind is complex else value


def input_key(item: Any) -> Any:
    """What must be equal in two runs' inputs for the runs to share a block."""
    if not isinstance(item, Tensor):
        return type(item)
    if item.layout is not torch.strided or item.is_nested:
        return item.layout
    return type(item), item.shape, item.stride(), item.dtype, item.device, item.requires_grad


class Captures:
    """The outer tensors that the blocks of one call have read so far."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.slots: dict[int, int] = {}
        self.key: tuple[Any, ...] = ()

    def add(self, tensor: Tensor) -> int:
        slot = self.slots[id(tensor)] = ~len(self.tensors)
        self.tensors.append(tensor)
        self.key += (input_key(tensor),)
        return slot


class Tape:
    """One run of one body. It holds each tensor, so that no `id` is used twice."""

    def __init__(self, parameters: Sequence[Any], captures: Captures) -> None:
        self.parameters = len(parameters)
        self.key = tuple(map(input_key, parameters))
        self.captures = captures
        self.items = list(parameters)
        self.entries: list[tuple[Any, ...]] = []
        self.marks: list[Any] = []
        self.literals: dict[int, Tensor] = {}
        """In a trace, a copy of each literal tensor, by its entry."""
        self.slots = captures.slots.copy()
        self.indices: dict[int, int] = {}
        """The slots of Python ints, by value. A `select` at one of these reads the slot."""
        for slot, item in enumerate(parameters):
            if isinstance(item, Tensor):
                self.slots[id(item)] = slot
            elif type(item) is int:
                self.indices[item] = slot

    def __getitem__(self, slot: int) -> Any:
        return self.items[slot] if slot >= 0 else self.captures.tensors[~slot]

    def by_slot(self) -> list[Any]:
        """A list that any slot can index, negative ones too."""
        return self.items + self.captures.tensors[::-1]

    def encode(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return constant(item, self.encode)
        slot = self.slots.get(id(item))
        if slot is None:
            slot = self.slots[id(item)] = self.captures.add(item)
        return slot

    def refer(self, item: Any) -> int | str | None:
        """A slot for a tensor that a block takes or returns; of anything else, only its kind."""
        if isinstance(item, Tensor):
            return self.encode(item)
        return None if item is None else type(item).__name__

    def add_results(self, results: Sequence[Any]) -> None:
        for result in results:
            if isinstance(result, Tensor):
                self.slots[id(result)] = len(self.items)
            self.items.append(result)

    def index_slot(self, index: int) -> int | None:
        """The slot that a Python index came from, so that `xs[i]` tapes the same for every `i`."""
        last = self.entries[-1][0] if self.entries else None
        if isinstance(last, Overload) and last.is_item and self.items[-1] == index:
            return len(self.items) - 1
        return self.indices.get(index)


_overloads: dict[int, Overload] = {}


class TapeWriter(torch_private.DispatchMode):
    """Writes to `tape`, while there is one."""

    supports_higher_order_operators = True

    def __init__(
        self,
        find_site: Callable[[], UserSite | None] | None = None,
        before: Callable[[Overload, Sequence[Any], Tape], None] | None = None,
        mark: Callable[[], Any] | None = None,
    ) -> None:
        """`before` sees each call before it runs, and may refuse it."""
        super().__init__()
        self.tape: Tape | None = None
        self.find_site, self.before = find_site, before
        self.missed = ""
        """What the body did that a tape cannot show. The call is then handed back."""
        self._mark = mark
        self._backward_pass = torch_private.backward_pass_id()
        self._installed = False

    def watch(self, tape: Tape | None, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Calls the function. Its operators go on `tape`, not on the tape of an outer body."""
        outer, self.tape = self.tape, tape
        install = tape is not None and not self._installed
        if install:
            torch_private.push_mode(self)
            self._installed = True
        try:
            return function(*args)
        finally:
            self.tape = outer
            if install:
                torch_private.pop_mode(None)
                self._installed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, tape = _overloads.get(id(func)), self.tape
        if op is None:
            if not isinstance(func, OpOverload):
                # Under a mode Dynamo does not look for its captures, so they would get no gradient.
                problem = "PyTorch's own operator cannot run in a body; use gradwalk.core's"
                raise OperatorError(func.name(), problem)
            op = _overloads[id(func)] = Overload(func)
        if tape is None or op.is_profilers:
            if op.written and getattr(args[0], "requires_grad", False):
                self.missed = WRITE_IN_A_TEST
            return op.kernel(*args, **kwargs) if kwargs else op.kernel(*args)
        if self.before:
            self.before(op, args, tape)
        detail = TensorSpec.of(args[0]) if op.changes_shape else None
        result = op.kernel(*args, **kwargs) if kwargs else op.kernel(*args)

        if type(result) is Tensor and op.is_plain:
            # The usual call takes only tensors that are known, and gives one.
            encoded, count = tuple(map(tape.slots.get, map(id, args))), 1
            if None in encoded:
                encoded = tuple(map(tape.encode, args))
        else:
            results = _listed(result)
            encoded, count = _encode_special(op, args, tape), len(results)
            detail = tuple(map(input_key, results)) if op.shape_varies else detail
        named = tuple((name, tape.encode(item)) for name, item in kwargs.items()) if kwargs else ()
        if not torch.is_grad_enabled():
            grad_mode = GRAD_OFF if torch_private.forward_ad_enabled() else _off_for_what()
        elif torch_private.backward_pass_id() == self._backward_pass:
            grad_mode = GRAD_ON
        else:
            grad_mode = IN_BACKWARD
        if torch_private.saved_tensors_hooks():
            self.missed = "it uses a checkpoint or hooks for saved tensors"
        site = self.find_site() if self.find_site else None
        tape.entries.append((op, encoded, named, grad_mode, count, site, detail))
        if type(result) is Tensor:
            tape.slots[id(result)] = len(tape.items)
            tape.items.append(result)
        else:
            tape.add_results(_listed(result))
        if self._mark:
            tape.marks.append(self._mark())
        return result


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else () if result is None else (result,)


def _off_for_what() -> int:
    """Forward mode is off too, which only inference mode and a custom Function's forward do."""
    return GRAD_OFF if torch.is_inference_mode_enabled() else IN_CUSTOM_FUNCTION


def _encode_special(op: Overload, args: Sequence[Any], tape: Tape) -> tuple[Any, ...]:
    if op.is_literal and id(args[0]) not in tape.slots:
        return ()
    encoded = [*map(tape.encode, args)]
    if op.index_position and (slot := tape.index_slot(args[op.index_position])) is not None:
        encoded[op.index_position] = slot
    return tuple(encoded)


def type_of(item: Any, site: UserSite | None = None) -> TensorSpec | str:
    if not isinstance(item, Tensor):
        if isinstance(item, list | tuple):
            raise CaptureError("an operator returns nested lists", site)
        return type(item).__name__
    if item.layout is not torch.strided or item.is_nested or item.is_quantized:
        raise CaptureError("a tensor is sparse, nested or quantized", site)
    if type(item) not in (Tensor, torch.nn.Parameter) and not torch_private.is_fake(item):
        raise CaptureError(f"a tensor is of the subclass {type(item).__name__}", site)
    return TensorSpec.of(item)
