"""What verifying one call comes to."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..recording import Phase, Verdict
from . import wording


@dataclass
class Result:
    kind: str
    message: str
    remedy: str = ""
    evidence: list[list[str]] = field(default_factory=list)
    phase: Phase = "backward"

    def write_to(self, verdict: Verdict) -> None:
        verdict.kind, verdict.message = self.kind, self.message
        verdict.details = {"remedy": self.remedy, "evidence": self.evidence, "phase": self.phase}


def unverified(name: str, error: Exception) -> Result:
    return Result("unverified", f"{name} could not be verified: {wording.cause(error)}")


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments; those of `*args` are numbered."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    extra = [f"{spec.varargs}[{i}]" for i in range(count - len(spec.args))]
    return [*spec.args, *extra][:count]
