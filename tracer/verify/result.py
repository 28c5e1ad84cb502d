"""What verifying one call comes to."""

from dataclasses import dataclass, field

from ..store import Phase, Verdict
from ..store.run import Observation, VerdictDetails


class UnverifiableError(Exception):
    """Its message says why nothing could be decided."""


class NoSafeWayError(UnverifiableError):
    """Only the script's own process could run the call again."""


@dataclass
class Result:
    kind: str
    message: str
    remedy: str = ""
    evidence: list[Observation] = field(default_factory=list)
    phase: Phase = "backward"

    @property
    def is_fault(self) -> bool:
        return self.kind in ("wrong_backward", "torch_mismatch", "torch_refusal")

    def write_to(self, verdict: Verdict) -> None:
        verdict.kind, verdict.message = self.kind, self.message
        verdict.details = VerdictDetails(self.remedy, self.evidence, self.phase)


def unverified(name: str, error: UnverifiableError) -> Result:
    if not isinstance(error, NoSafeWayError):
        return Result("unverified", f"{name} could not be verified: {error}")
    return Result(
        "unverified",
        f"{name} could not be verified without touching the script: {error}",
        "Pass --verify to run it again in the script's own process, which repeats its effects.",
    )
