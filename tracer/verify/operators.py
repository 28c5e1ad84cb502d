"""Verifies one control-flow call: the forward at once, the gradients when cotangents arrive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..recording import Phase, Verdict
from . import autograd_private, operator_results, python_state
from .comparison import Mismatch, mismatches
from .cotangents import Arrival, Listener
from .isolation import RandomState, UnverifiableError, isolated
from .replicas import (
    Call,
    Pair,
    RefusalError,
    Replica,
    output_leaves,
    refusing,
    replicate,
    rounding_of,
)
from .result import Result, argument_names, unverified

if TYPE_CHECKING:
    from ..recorder import Recorder

_MOST_PASSES = 6


class Trial:
    """Keeps `verdict` up to date until it is finished."""

    def __init__(self, recorder: "Recorder", call: Call, outputs: Any, verdict: Verdict) -> None:
        self.verdict = verdict
        self._passes = 0
        self._passes_before = recorder.passes_done
        self._recorder = recorder
        self._name = call.name
        self._devices = call.random_state.devices
        self._listeners: list[Listener] = []
        self._eps = 0.0
        self._other_draws = False
        self._if_trained: Result | None = None
        with self._attempt([*call.args, *call.kwargs.values()], "forward") as rewind:
            self._start(call, output_leaves(outputs), rewind)

    @property
    def passed_over(self) -> bool:
        """Whether a training step has gone by without its gradients being compared."""
        waiting = bool(self._listeners) and not self._passes
        undecided = waiting or self.verdict.kind == "unverified"
        return undecided and self._recorder.passes_done > self._passes_before

    def finish(self) -> None:
        """At the end of the run."""
        trained = self._recorder.passes_done > self._passes_before
        if self._if_trained and trained and self.verdict.kind == "verified":
            self._if_trained.write_to(self.verdict)
        self._close()

    def _close(self) -> None:
        for listener in self._listeners:
            listener.close()
        self._listeners.clear()

    @contextmanager
    def _attempt(self, roots: list[Any], phase: Phase) -> Iterator[Callable[[], None]]:
        try:
            with isolated(self._recorder, roots, self._devices) as rewind:
                yield rewind
        except RefusalError as error:
            self._conclude(operator_results.refusal(self._name, error.__cause__ or error, phase))
        except Exception as error:
            self._conclude(unverified(self._name, error))

    def _conclude(self, result: Result) -> None:
        result.write_to(self.verdict)
        self._close()

    def _start(self, call: Call, outputs: list[Any], rewind: Callable[[], None]) -> None:
        replicated = replicate(call, rewind)
        pairs, inputs = [replicated.pair], replicated.inputs
        ours, theirs = replicated.pair
        self._eps = rounding_of(call, replicated)
        if not len(outputs) == len(ours.outputs) == len(theirs.outputs):
            raise UnverifiableError("PyTorch's own returns another number of tensors")
        differing = mismatches(ours.outputs, theirs.outputs, self._eps)
        self._other_draws = bool(differing) and replicated.is_random
        if self._other_draws:
            error = UnverifiableError("PyTorch's own draws its random numbers in another order")
            unverified(self._name, error).write_to(self.verdict)
        elif differing:
            labels = [f"output {slot}" for slot in range(len(outputs))]
            return self._conclude(operator_results.mismatch(self._name, 0, differing, labels))
        else:
            operator_results.agreement(self._name, 0).write_to(self.verdict)
        names = _names(call, inputs)
        self._if_trained = self._spurious_gradient(replicated.pair, names)
        if any(isinstance(output, Tensor) and output.requires_grad for output in outputs):
            if call.name == "associative_scan":
                pairs.append(replicate(call, rewind, inputs).pair)
            self._listen(pairs, outputs, inputs, names, order=1)

    def _spurious_gradient(self, pair: Pair, names: list[str]) -> Result | None:
        """PyTorch may differentiate an output that is a constant, as after a loop with no trips.
        No cotangent will reach that output under gradwalk, so it gets ones."""
        ones = {
            slot: torch.ones_like(theirs)
            for slot, (ours, theirs) in enumerate(zip(*(r.outputs for r in pair), strict=True))
            if ours is not None and theirs is not None and theirs.requires_grad > ours.requires_grad
        }
        try:
            gradients = refusing(lambda: pair.theirs.gradients(ones, create_graph=False))
        except RefusalError:
            return None  # That matters only if the script differentiates this call.
        # A NaN here may come from the zeros that it pushes through the other outputs.
        differing = mismatches([None] * len(names), gradients, self._eps, ones.values())
        if not (differing := [mismatch for mismatch in differing if not mismatch.nonfinite]):
            return None
        result = operator_results.mismatch(self._name, 1, differing, [f"∇{name}" for name in names])
        result.evidence.append(["cotangent", "ones, for an output that should be a constant"])
        return result

    def _listen(
        self,
        pairs: list[Pair],
        outputs: list[Any],
        inputs: list[Tensor],
        names: list[str],
        order: int,
    ) -> None:
        def arrived(arrival: Arrival) -> None:
            self._passes += 1
            with self._attempt([], "backward"), torch.enable_grad():
                self._compare(pairs, inputs, names, order, arrival)
            if self._passes >= _MOST_PASSES:
                self._close()
            elif not arrival.create_graph and listener in self._listeners:
                listener.close()
                self._listeners.remove(listener)

        listener = Listener(self._recorder, outputs, inputs, arrived)
        self._listeners.append(listener)

    def _compare(
        self,
        pairs: list[Pair],
        inputs: list[Tensor],
        names: list[str],
        order: int,
        arrival: Arrival,
    ) -> None:
        cotangents = {
            slot: cotangent.detach().clone().requires_grad_(cotangent.requires_grad)
            for slot, cotangent in arrival.cotangents.items()
        }
        state = RandomState(self._devices)
        differentiate = partial(_differentiated, cotangents=cotangents, arrival=arrival)
        derived = [differentiate(pair) for pair in pairs]
        redraws = state.has_advanced()
        differing = self._differing(derived, cotangents, arrival)
        if self._other_draws and not redraws:
            return
        if differing:
            labels = [f"∇{name}" for name in names]
            result = operator_results.mismatch(self._name, order, differing, labels, redraws)
            return self._conclude(result)
        if self.verdict.kind == "verified":
            operator_results.agreement(self._name, order).write_to(self.verdict)
        if arrival.create_graph:
            # The gradients are now outputs in their turn, and the cotangents are inputs.
            live = {s: v for s, v in arrival.cotangents.items() if v.requires_grad}
            gradients = [arrival.gradients.get(slot) for slot in range(len(inputs))]
            names = [*names, *(f"(the cotangent of output {slot})" for slot in live)]
            self._listen(derived, gradients, [*inputs, *live.values()], names, order + 1)

    def _differing(
        self, derived: list[Pair], cotangents: dict[int, Tensor], arrival: Arrival
    ) -> list[Mismatch]:
        if not all(bool(cotangent.isfinite().all()) for cotangent in cotangents.values()):
            raise UnverifiableError("the gradient that reached it was not finite")
        found, *shaken = (
            [
                mismatch
                for mismatch in mismatches(
                    ours.outputs, theirs.outputs, self._eps, cotangents.values()
                )
                # A pass may ask for only some gradients.
                if mismatch.slot in arrival.gradients or mismatch.ours is None
            ]
            for ours, theirs in derived
        )
        # At a tie, the order of combining decides which valid subgradient comes out.
        at_tie = shaken and not shaken[0] and not any(mismatch.nonfinite for mismatch in found)
        return [] if at_tie else found


def _differentiated(pair: Pair, cotangents: dict[int, Tensor], arrival: Arrival) -> Pair:
    """The replicas of the call's backward: their outputs are the gradients."""
    seeds = [[cotangent] for cotangent in cotangents.values() if cotangent.requires_grad]

    def backward(replica: Replica) -> Replica:
        gradients = replica.gradients(cotangents, arrival.create_graph)
        return Replica(gradients, [*replica.inputs, *seeds])

    return Pair(backward(pair.ours), refusing(lambda: backward(pair.theirs)))


def _names(call: Call, inputs: list[Tensor]) -> list[str]:
    """The user's name for each input if there is one, or else the operator's."""
    arguments = dict(zip(argument_names(call.theirs, len(call.args)), call.args, strict=True))
    arguments |= call.kwargs
    functions = [leaf for leaf in autograd_private.flatten(arguments) if callable(leaf)]
    names = {
        id(leaf): name + path
        for name, argument in arguments.items()
        for path, leaf in autograd_private.flatten_with_paths(argument)
    }
    for function in functions:
        names |= {id(obj): name for name, obj in getattr(function, "__globals__", {}).items()}
    names |= {id(obj): name for name, obj in python_state.reachable(functions) if name}
    return [names.get(id(tensor), "(a closed-over tensor)") for tensor in inputs]
