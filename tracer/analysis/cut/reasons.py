"""Puts a cut into words."""

from dataclasses import replace
from typing import NamedTuple

from ...store import NONE, Event, ScopeKind, StepFlag
from ..blame import blame, context, name_of, operator_name, scope_place, source_line
from ..explain import families
from ..finding import Finding
from ..flow import Flow, has

TO_PYTHON = {"_local_scalar_dense": ".item()", Event.NUMPY: ".numpy()", Event.TOLIST: ".tolist()"}
_NAMES_SHOWN = 3


class Cut(NamedTuple):
    step: int
    value: int
    """What it took out of autograd."""
    reentry: int = NONE
    """The step at which a number that left for Python came back."""
    into_leaf: bool = False


def _starvation(flow: Flow, leaves: list[int]) -> str:
    names = [f"`{name}`" for name in map(flow.name, leaves) if name][:_NAMES_SHOWN]
    if (rest := len(leaves) - len(names)) and names:
        names.append(f"{rest} more")
    elif rest:
        names.append("a leaf" if rest == 1 else f"{rest} leaves")
    who = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    verbs = ("influences", "gets") if len(leaves) == 1 else ("influence", "get")
    return f"{who} {verbs[0]} the loss but {verbs[1]} no gradient"


def graphless_finding(flow: Flow, pass_: int, leaves: list[int]) -> Finding:
    row = flow.recording.scope(pass_)
    how = f"the loss is computed from a gradient that this {row.name} gives without a history"
    return Finding(
        "cut",
        "warning",
        f"{_starvation(flow, leaves)}: {how}",
        "backward",
        row.name,
        row.site,
        row.first,
        tuple(flow.recording.within(pass_)),
        "Pass create_graph=True, so that the gradient can be differentiated in turn.",
    )


def cut_finding(flow: Flow, cut: Cut, leaves: list[int]) -> Finding:
    how, remedy = _explanation(flow, cut)
    message = f"{_starvation(flow, leaves)}: {how}"
    finding = blame(flow, cut.step).finding("cut", "warning", message)
    related = []
    if cut.reentry != NONE:
        related.append(
            blame(flow, cut.reentry).place("the number comes back here, with no history")
        )
    if functions := flow.enclosing(cut.step, ScopeKind.FUNCTION):
        call = scope_place(flow, functions[0], "")
        finding = replace(finding, site=call.site or finding.site, within=call.within)
    evidence = context(flow, cut.step)
    if len(flow.gaps):
        evidence.append(("not checked", "the training steps that are not in the recording"))
    return replace(finding, remedy=remedy, evidence=tuple(evidence), related=tuple(related))


def _explanation(flow: Flow, cut: Cut) -> tuple[str, str]:
    """What took the value out of autograd, and the remedy."""
    family, operator = flow.family(cut.step), operator_name(flow, cut.step)
    name = name_of(flow, cut.value)
    if functions := flow.enclosing(cut.step, ScopeKind.FUNCTION):
        function = flow.recording.text(flow.scopes.name[functions[0]])
        if "Checkpoint" in function:
            return (
                "it is used inside a reentrant checkpoint none of whose inputs requires a gradient",
                "Pass use_reentrant=False to checkpoint.",
            )
        return (
            f"{function} gives {name} no gradient",
            f"Pass it to {function}.apply as an argument, and return its gradient from backward.",
        )
    if family in TO_PYTHON:
        return (
            f"{TO_PYTHON[family]} takes {name} out of autograd",
            "Keep it a tensor: use torch's functions in place of math's or NumPy's, and "
            "torch.stack in place of torch.tensor.",
        )
    if family in families.FROM_PYTHON:
        return (
            f"a new tensor is built from the number in {name}, without its history",
            "Build it with torch.stack, which keeps the history.",
        )
    if cut.into_leaf:
        return (
            f"{name} becomes the data of another leaf, without its history",
            "nn.Parameter(x), leaf.data = x, copy_ and deepcopy keep only the numbers. Compute "
            "with the tensor itself, through torch.nn.functional or torch.func.functional_call.",
        )
    if family == "detach":
        return (
            f"detach takes {name} out of autograd",
            "Remove the detach (or .data, or torch.tensor(x)). If the leaf is meant to stay fixed, "
            "set requires_grad=False on it.",
        )
    if not has(flow.steps.flags[cut.step], StepFlag.GRAD_ENABLED):
        if ".sample(" in source_line(flow, blame(flow, cut.step).site):
            return (
                f"{name} is read by sample(), which runs under no_grad",
                "Draw with rsample(). If there is none, put log_prob(sample) in the loss.",
            )
        return (
            f"{name} is read under no_grad",
            "Move this out of torch.no_grad() or inference_mode(). If the leaf is meant to stay "
            "fixed, set requires_grad=False on it.",
        )
    dtype = flow.type(flow.outputs(cut.step)[0]).dtype
    verb = "it is cast to" if family in ("_to_copy", "copy") else f"{operator} turns {name} into"
    return (
        f"{verb} {dtype}, which has no gradient"
        if "float" not in dtype
        else f"{operator} has no gradient",
        "Use a smooth form (sigmoid, softmax), or a straight-through estimator: "
        "x + (hard(x) - x).detach().",
    )
