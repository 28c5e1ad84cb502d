"""What verifying one call comes to."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..store import Phase, Verdict
from ..store.run import Observation, VerdictDetails
from .errors import NoSafeWayError, UnverifiableError


@dataclass
class Result:
    kind: str
    message: str
    remedy: str = ""
    evidence: list[list[str]] = field(default_factory=list)
    phase: Phase = "backward"

    @property
    def is_fault(self) -> bool:
        return self.kind in ("wrong_backward", "torch_mismatch", "torch_refusal")

    def write_to(self, verdict: Verdict) -> None:
        verdict.kind, verdict.message = self.kind, self.message
        evidence = [Observation(*row) for row in self.evidence]
        verdict.details = VerdictDetails(self.remedy, evidence, self.phase)


def unverified(name: str, error: UnverifiableError) -> Result:
    if not isinstance(error, NoSafeWayError):
        return Result("unverified", f"{name} could not be verified: {error}")
    return Result(
        "unverified",
        f"{name} could not be verified without touching the script: {error}",
        "Pass --verify to run it again in the script's own process, which repeats its effects.",
    )


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments; those of `*args` are numbered."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    extra = [f"{spec.varargs}[{i}]" for i in range(count - len(spec.args))]
    return [*spec.args, *extra][:count]
