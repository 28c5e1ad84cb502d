"""Compares core with PyTorch's own operator on one call. This is the part that a host runs."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.torch_private import without_autocast
from ..recorder.recorder import Recorder
from ..standin import own_operator
from . import operator_results
from .comparison import Mismatch, mismatches
from .differences import widened
from .random_state import RandomState
from .replicas import (
    RefusalError,
    Replica,
    ReplicaPair,
    ScriptCall,
    refusing,
    replicate,
    rounding_of,
)
from .result import Result, UnverifiableError, unverified


class Opening(NamedTuple):
    """What comparing the forward showed."""

    result: Result
    input_ids: Sequence[int] = ()
    """The `id` of each tensor that the call reads and that needs a gradient."""


class _Order(NamedTuple):
    """The call itself, or one of its backwards, whose outputs are then the gradients."""

    number: int
    pairs: list[ReplicaPair]
    names: list[str]


class Examination:
    def __init__(self, recorder: Recorder, call: ScriptCall, outputs: int) -> None:
        self._recorder, self._call, self._outputs = recorder, call, outputs
        self._orders: list[_Order] = []
        self._eps = 0.0
        self._other_draws = False

    def compare_forward(self) -> Opening:
        try:
            return self._compare_forward()
        except RefusalError as error:
            _require_a_working_operator()
            return Opening(operator_results.refusal(self._call.name, str(error), "forward"))

    def compare_backward(
        self, stage: int, cotangents: dict[int, Tensor], reached: Collection[int], again: bool
    ) -> Result | None:
        """None where nothing was learnt. `reached` has the inputs that the script's pass asked for.

        Stage 0 is the call. With `again`, this backward becomes the next stage.
        """
        try:
            with torch.enable_grad(), without_autocast():
                return self._compare_backward(self._orders[stage], cotangents, reached, again)
        except RefusalError as error:
            _require_a_working_operator()
            return operator_results.refusal(self._call.name, str(error), "backward")

    def rehearse_backward(self) -> None:
        """Raises now if this host could not differentiate the call later."""
        for pair in (order.pairs[0] for order in self._orders):
            outputs = enumerate(pair.ours.outputs)
            ones = {slot: torch.ones_like(t) for slot, t in outputs if t is not None}
            with suppress(RefusalError):
                _differentiated(pair, ones, again=False)

    def _compare_forward(self) -> Opening:
        call, replicated = self._call, replicate(self._call)
        pairs, inputs = [replicated.pair], replicated.inputs
        ours, theirs = replicated.pair
        self._eps = rounding_of(call, replicated)
        if not self._outputs == len(ours.outputs) == len(theirs.outputs):
            raise UnverifiableError("PyTorch's own returns another number of tensors")
        differing = mismatches(ours.outputs, theirs.outputs, self._eps)
        self._other_draws = bool(differing) and replicated.is_random
        if self._other_draws:
            error = UnverifiableError("PyTorch's own draws its random numbers in another order")
            result = unverified(call.name, error)
        elif differing:
            if mismatches(ours.outputs, replicate(call).pair.ours.outputs, self._eps):
                raise UnverifiableError("it gives other results each time that it runs")
            labels = [f"output {slot}" for slot in range(self._outputs)]
            return Opening(operator_results.mismatch(call.name, 0, differing, labels))
        else:
            result = operator_results.agreement(call.name, 0)
        if call.name == "associative_scan" and inputs:
            pairs.append(replicate(call, inputs).pair)
        named = zip(inputs, self._recorder.names_of(inputs), strict=True)
        names = [name or call.argument_name(tensor) for tensor, name in named]
        self._orders.append(_Order(1, pairs, names))
        return Opening(result, [*map(id, inputs)])

    def _compare_backward(
        self, order: _Order, cotangents: dict[int, Tensor], reached: Collection[int], again: bool
    ) -> Result | None:
        name, state = self._call.name, RandomState(self._call.random_state.devices)
        derived = [_differentiated(pair, cotangents, again) for pair in order.pairs]
        redraws = state.has_advanced()
        differing = self._differing(order, derived, cotangents, reached)
        if again:
            # The gradients are now outputs in their turn, and the cotangents are inputs.
            seeds = [
                f"(the cotangent of output {s})" for s, v in cotangents.items() if v.requires_grad
            ]
            self._orders.append(_Order(order.number + 1, derived, order.names + seeds))
        if differing and (redraws or not self._other_draws):
            labels = [f"∇{name}" for name in order.names]
            return operator_results.mismatch(name, order.number, differing, labels, redraws)
        # Under zeros, such as a later call fills in, even a wrong backward gives the right answer.
        if self._other_draws or not any(widened(seed).any() for seed in cotangents.values()):
            return None
        return operator_results.agreement(name, order.number)

    def _differing(
        self,
        order: _Order,
        derived: list[ReplicaPair],
        cotangents: dict[int, Tensor],
        reached: Collection[int],
    ) -> list[Mismatch]:
        if not all(widened(cotangent).isfinite().all() for cotangent in cotangents.values()):
            raise UnverifiableError("the gradient that reached it was not finite")
        found, *shaken = (
            [
                mismatch
                for mismatch in mismatches(
                    ours.outputs, theirs.outputs, self._eps, cotangents.values()
                )
                # A pass may ask for only some gradients. A second derivative gets no zeros
                # filled in, so its pass does not reach an input that only PyTorch gives a share.
                if mismatch.slot in reached or (mismatch.ours is None and order.number > 1)
            ]
            for ours, theirs in derived
        )
        # At a tie, the order of combining decides which valid subgradient comes out.
        at_tie = shaken and not shaken[0] and not any(mismatch.nonfinite for mismatch in found)
        return [] if at_tie else found


def _differentiated(pair: ReplicaPair, cotangents: dict[int, Tensor], again: bool) -> ReplicaPair:
    """The replicas of the call's backward: their outputs are the gradients."""
    seeds = [[cotangent] for cotangent in cotangents.values() if cotangent.requires_grad]

    def backward(replica: Replica) -> Replica:
        return Replica(replica.gradients(cotangents, again), [*replica.inputs, *seeds])

    return ReplicaPair(backward(pair.ours), refusing(lambda: backward(pair.theirs)))


def _require_a_working_operator() -> None:
    """Raises if PyTorch refuses even a plain call here: the script is then not to blame."""
    with torch.inference_mode(False), torch.enable_grad(), own_operator.as_without_gradwalk():
        x = torch.ones((), device="cpu", requires_grad=True)
        torch.cond(x > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).backward()
