"""Runs every analysis over a recording, and ranks what they find."""

from weakref import WeakKeyDictionary

from ..store import NONE, Store, Verdict
from .blame import context
from .cut.cuts import find_cuts
from .finding import Finding, Severity
from .flow import Flow
from .growth.trends import find_growth
from .nonfinite.overflow import find_silent_overflows
from .nonfinite.symptoms import raised_over
from .nonfinite.trails import find_nonfinite
from .notes import find_dropped_nonfinite, find_stop, find_undecided
from .raised.failures import find_exception
from .raised.freed import find_freed_graphs
from .raised.inplace import find_inplace

_SEVERITIES: dict[str, Severity] = {
    "wrong_backward": "error",
    "torch_mismatch": "error",
    "torch_refusal": "warning",
}
_RANKS = [
    ("nonfinite", "inplace", "freed_graph", "wrong_backward"),
    ("torch_mismatch",),
    ("exception",),
    ("torch_refusal",),
    ("cut",),
    ("exploding", "vanishing"),
]
"""Within a rank, the earlier fault comes first: it may have caused the later."""

_checked: WeakKeyDictionary[Store, dict[tuple[int, float], list[Finding]]] = WeakKeyDictionary()


def check(recording: Store, threshold: float = 1e4) -> list[Finding]:
    """The findings, most important first, one for each root cause. Cached for each recording.

    `threshold` is the factor by which a carry's gradient must change to vanish or explode.
    """
    if not threshold > 1:
        raise ValueError(f"the threshold must be above 1, not {threshold}")
    # The recording of a `with record()` block is empty until the block ends.
    known, key = _checked.setdefault(recording, {}), (len(recording), threshold)
    if key not in known:
        known[key] = _analyse(Flow(recording), threshold)
    return list(known[key])


def _analyse(flow: Flow, threshold: float) -> list[Finding]:
    ending = flow.recording.run.ending
    nonfinite = find_dropped_nonfinite(flow) + find_nonfinite(flow)
    if not any(finding.severity == "error" for finding in nonfinite):
        nonfinite += find_silent_overflows(flow) + find_stop(flow)
    raised = find_inplace(flow) + find_freed_graphs(flow)
    findings = nonfinite + [finding for finding, _ in raised] + _verdicts(flow)
    failed = [step for _, step in raised if step != NONE]
    explained = (nonfinite and raised_over(flow) != NONE) or any(
        flow.recording.step(step).arguments.get("message") == ending.message for step in failed
    )
    findings += [] if explained else find_exception(flow)
    causing, other_cuts = find_cuts(flow)
    faulty = {finding.site for finding in findings if finding.kind == "wrong_backward"}
    findings += [cut for cut in other_cuts if cut.site not in faulty]
    findings += find_growth(flow, threshold) + find_undecided(flow)
    ranked = sorted(_distinct(findings), key=_rank)
    # A cut that made the script raise is the cause, and stands before that exception.
    at = next((n for n, finding in enumerate(ranked) if _rank(finding)[0] >= 2), len(ranked))
    return ranked[:at] + causing + ranked[at:]


def _distinct(findings: list[Finding]) -> list[Finding]:
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.op, finding.site or finding.message), finding)
    return list(first.values())


def _rank(finding: Finding) -> tuple[int, int]:
    rank = next((n for n, kinds in enumerate(_RANKS) if finding.kind in kinds), len(_RANKS))
    return rank, finding.step if rank < len(_RANKS) else 0


def _verdicts(flow: Flow) -> list[Finding]:
    return [_from_verdict(flow, v) for v in flow.recording.run.verdicts if v.kind != "verified"]


def _from_verdict(flow: Flow, verdict: Verdict) -> Finding:
    severity = _SEVERITIES.get(verdict.kind, "note")
    step = verdict.step if 0 <= verdict.step < len(flow.steps) else NONE
    evidence = [(str(label), str(text)) for label, text in verdict.details.get("evidence", ())]
    around = [row for row in context(flow, step) if row[0] != "branch"] if step != NONE else []
    return Finding(
        verdict.kind,
        severity,
        verdict.message,
        verdict.details.get("phase", "backward" if severity == "error" else "forward"),
        verdict.op,
        verdict.site,
        step,
        tuple(verdict.within),
        verdict.details.get("remedy", ""),
        (*evidence, *around),
    )
