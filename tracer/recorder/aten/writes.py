"""The outputs of an operator that changes its arguments, or whose results are not there yet."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...store import OperandFlag
from ...torch_private import is_plain
from ..tensors.tracker import Tracker
from ..tensors.unused import Origin
from ..tensors.uses import Keywords
from .schema import Operator, tensors_in

_OUTPUT = OperandFlag.OUTPUT.value
_WRITTEN = OperandFlag.WRITTEN.value


class Writes:
    """Make it between reading the inputs and calling the operator."""

    def __init__(self, tracker: Tracker, operator: Operator, args: Any, kwargs: Keywords) -> None:
        self._tracker, self._operator = tracker, operator
        self._copies_unwritten, tracker.copies_unwritten = tracker.copies_unwritten, False
        self.targets = operator.written(args, kwargs)
        self.in_place = self.targets[0] if operator.in_place and len(self.targets) == 1 else None
        self._old = {id(tensor): tracker.label(tensor) for tensor in self.targets}
        for tensor in self.targets if operator.writes else ():
            tracker.before_write(tensor)

    def finish(
        self, step: int, inputs: Sequence[Tensor], result: Any, rows: list[int]
    ) -> list[Tensor]:
        """Adds the outputs to the inputs' rows of `Operands`, and gives them."""
        tracker, operator, unmarked = self._tracker, self._operator, set(self._old)
        for position, tensor in enumerate(inputs):
            if id(tensor) in unmarked:
                unmarked.remove(id(tensor))
                rows[3 * position + 2] |= _WRITTEN
        outputs = tensors_in(result)
        returned = set(map(id, outputs))
        outputs += [tensor for tensor in self.targets if id(tensor) not in returned]
        for slot, tensor in enumerate(outputs):
            before = self._old.get(id(tensor))
            if slot in operator.uses.scratch:
                entry = tracker.made_unread(tensor, step, Origin.SCRATCH)
            elif self._copies_unwritten and before is not None:
                entry = tracker.written_from_unwritten(tensor, step, before)
            elif operator.unfilled or self._copies_unwritten:
                entry = tracker.made_unread(tensor, step, Origin.EMPTY)
            elif operator.pending and before is None:
                entry = tracker.made_unread(tensor, step, None)
            elif operator.moves or (operator.is_literal and _is_lent(tensor)):
                entry = tracker.brought(tensor, step)
            elif before is None:
                entry = tracker.made(tensor, step)
            else:
                entry = tracker.written(
                    tensor, step, before, operator.overwrites, not operator.pending
                )
            if operator.pending:
                tracker.share(tensor, entry.value)
            if before is not None and (operator.moves or operator.unfilled):
                tracker.version_bumped(tensor)
            if before is not None and entry.name != before.name:
                tracker.rename(entry, before.name)
            rows += (step, entry.value, _OUTPUT)
        return outputs


def _is_lent(tensor: Tensor) -> bool:
    """Whether its memory is another's, such as an array's. `torch.tensor` makes a copy."""
    return is_plain(tensor) and not tensor.untyped_storage().resizable()
