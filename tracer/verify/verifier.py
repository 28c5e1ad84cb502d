"""Receives the calls that a script makes, and picks those to verify."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from ...core import observer
from ...core.torch_private import is_transforming
from .. import torch_private
from ..recorder.recorder import Recorder
from ..standin.containers import tensors_in
from ..standin.dry_run import running_lines
from ..store import Verdict
from .forks import Fork
from .functions import FunctionCall
from .hosts import Host, unseen
from .random_state import RandomState
from .replicas import ScriptCall
from .result import NoSafeWayError, Result, UnverifiableError, unverified
from .situations import Situation, SituationObserver
from .trial import Trial

_MOST_TRIALS = 4
"""Of one situation."""


class Verifier:
    """Adds a `Verdict` to the recorder's run for each call that it verifies."""

    def __init__(self, recorder: Recorder, insists: bool) -> None:
        """`insists`: where no fork can run a call again, the script's own process does."""
        self._recorder, self._insists = recorder, insists
        self._settled: set[Hashable] = set()
        """The calls of Functions that there is no use in verifying again."""
        self._calls: Counter[Hashable] = Counter()
        self._function_verdicts: dict[Hashable, Verdict] = {}
        self._trials: defaultdict[Hashable, list[tuple[Hashable, Trial]]] = defaultdict(list)
        self._in_operator = False

    def function_called(self, cls: type, args: tuple[Any, ...]) -> None:
        """For `Functions.on_call`. A backward may be wrong for only some inputs, so calls
        1, 2, 4, 8 … of each call site are verified."""
        if self._recorder.active and _can_be_rerun(cls):
            verdict = self._new_verdict(cls.__name__)
            with unseen(self._recorder):
                self._consider_function(cls, args, verdict)

    def _consider_function(self, cls: type, args: tuple[Any, ...], verdict: Verdict) -> None:
        needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        # A class that is defined inside a function is a new one at each call.
        key = cls.__module__, cls.__qualname__, verdict.site, needs
        self._calls[key] += 1
        earlier = self._function_verdicts.get(key)
        if not any(needs) or self._calls[key].bit_count() > 1 or key in self._settled:
            return
        try:
            result = self._verify(Host(FunctionCall(cls, args), _devices(args)))
        except UnverifiableError as error:
            result = unverified(cls.__name__, error)
            if isinstance(error, NoSafeWayError):
                self._settled.add(key)
        if result.is_fault:
            self._settled.add(key)
        if earlier and not result.is_fault:
            if earlier.kind == "unverified":
                result.write_to(earlier)
            return
        result.write_to(verdict)
        self._function_verdicts[key] = verdict
        self._recorder.add_verdict(verdict)

    def operator_called(
        self,
        ours: Callable[..., Any],
        theirs: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Runs `ours`, and verifies the call if its situation is new. A nested call is verified
        as part of the outermost one."""
        current = observer.current()
        if self._in_operator or current is None or _is_plain_python(theirs, args, kwargs):
            return ours(args, kwargs)
        verdict = self._new_verdict(theirs.__name__)
        with unseen(self._recorder):
            call = ScriptCall(ours, theirs, args, kwargs, RandomState(_devices((args, kwargs))))
        watcher: Any = SituationObserver(current)
        self._in_operator = True
        try:
            with observer.observing(watcher):
                outputs = ours(args, kwargs)
        finally:
            self._in_operator = False
        with unseen(self._recorder):
            self._consider_operator(call, outputs, watcher.situations, verdict)
        return outputs

    def _consider_operator(
        self, call: ScriptCall, outputs: Any, situations: set[Situation], verdict: Verdict
    ) -> None:
        needs = tuple(t.requires_grad for t in tensors_in((call.args, call.kwargs, outputs)))
        keys = [(verdict.site, needs, situation) for situation in situations]
        callers = running_lines()
        if new := [key for key in keys if self._is_due(key, callers)]:
            self._recorder.add_verdict(verdict)
            for earlier in self._all_trials():
                earlier.close_if_idle()
            trial = Trial(self._recorder, call, outputs, verdict, self._insists)
            for key in new:
                self._trials[key].append((callers, trial))

    def close(self) -> None:
        for trial in self._all_trials():
            trial.close()

    def _all_trials(self) -> list[Trial]:
        return [trial for trials in self._trials.values() for _, trial in trials]

    def _verify(self, live: Host[FunctionCall]) -> Result:
        try:
            with closing(Fork(live)) as fork:
                if result := fork.ask(FunctionCall.verify_if_stateless):
                    return result
            with closing(Fork(live)) as fork:
                return fork.ask(FunctionCall.verify_in_forks, may_idle=True)
        except NoSafeWayError:
            if not self._insists:
                raise
        return live.ask(FunctionCall.verify)

    def _new_verdict(self, op: str) -> Verdict:
        here = self._recorder.here()
        message = f"{op} could not be verified: verification was interrupted"
        return Verdict("unverified", op, here.site, list(here.within), here.step, message)

    def _is_due(self, key: Hashable, callers: Hashable) -> bool:
        """A situation is tried again when it is reached from other lines, which may take other
        derivatives, and when a training step went by without differentiating it."""
        trials = self._trials[key]
        if len(trials) >= _MOST_TRIALS or any(trial.is_final for _, trial in trials):
            return False
        return all(trial.passed_over for earlier, trial in trials if earlier == callers)


def _can_be_rerun(cls: Any) -> bool:
    has_no_backward = cls.backward is cls.vjp is torch.autograd.Function.backward
    return not (
        has_no_backward
        or cls.__module__.startswith(("torch.", "gradwalk."))
        or torch.is_inference_mode_enabled()
        or is_transforming()
        or torch_private.is_tracing()
    )


def _is_plain_python(operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Given a Python number, cond and switch only call the branch."""
    selector = args[0] if args else kwargs.get("pred", kwargs.get("index"))
    return operator.__name__ in ("cond", "switch") and not isinstance(selector, Tensor)


def _devices(tree: Any) -> set[torch.device]:
    return {tensor.device for tensor in tensors_in(tree)}
