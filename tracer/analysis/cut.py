"""Finds leaves that need a gradient and influence a loss, but never get one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from ..recording import (
    NONE,
    Column,
    Event,
    OperandFlag,
    Role,
    ScopeKind,
    Site,
    StepFlag,
    ValueFlag,
    decode_stack,
)
from . import families
from .escapes import PythonFlow
from .finding import Finding
from .flow import Flow, has
from .influence import descendants, influencing, starts_afresh, tracked_rows
from .places import blame, context, name_of, operator_name, scope_place

_NO_GRAPH = ("does not require grad and does not have a grad_fn", "have been used in the graph")
_TO_PYTHON = {"_local_scalar_dense": ".item()", Event.NUMPY: ".numpy()", Event.TOLIST: ".tolist()"}
_HOLDS_A_NUMBER = re.compile(r'(?<!"tensor": )\b\d')
_NAMES_SHOWN = 3


class _Cut(NamedTuple):
    step: int
    value: int
    """What it took out of autograd."""
    reentry: int = NONE
    """The step at which a number that left for Python came back."""


def find_cuts(flow: Flow) -> tuple[list[Finding], list[Finding]]:
    """The cuts that made a backward raise, and the others."""
    starving = _starving(flow)
    refused = _refused_loss(flow)
    losses = flow.ports.primal[flow.loss_ports].tolist() + refused
    if not starving or not losses:
        return [], []
    findings = _Search(flow, starving, losses).findings()
    return (findings, []) if refused else ([], findings)


def _starving(flow: Flow) -> list[list[int]]:
    """For each leaf that got no gradient, its values: an update gives it a new one."""
    storage, ports = flow.values.storage, flow.ports
    leaves = np.flatnonzero(has(flow.values.flags, ValueFlag.LEAF))
    got = ports.primal[(ports.role <= Role.HANDED) & (ports.primal != NONE) & (ports.value != NONE)]
    got = got[has(flow.values.flags[got], ValueFlag.LEAF)]
    leaves = leaves[~np.isin(storage[leaves], storage[got])]
    # `p.data = ...` moves a leaf to other memory, but leaves its name.
    names = flow.values.name
    leaves = leaves[
        ~np.isin(names[leaves], names[got]) | (names[leaves] == NONE) | _is_parameter(flow, leaves)
    ]
    trained = ports.value[flow.ports_of(ScopeKind.OPTIMIZER, Role.ARGUMENT)]
    if len(trained):
        # A module that no optimizer holds is frozen, as a teacher or a target network is.
        leaves = leaves[~_is_parameter(flow, leaves) | np.isin(storage[leaves], storage[trained])]
    groups = defaultdict(list)
    for leaf, memory in zip(leaves.tolist(), storage[leaves].tolist(), strict=True):
        groups[memory].append(leaf)
    return list(groups.values())


def _is_parameter(flow: Flow, values: Column) -> Column:
    return has(flow.values.flags[values], ValueFlag.PARAMETER)


def _refused_loss(flow: Flow) -> list[int]:
    """The loss of a backward that raised because autograd does not lead from it to a leaf."""
    ending = flow.recording.run.ending
    if ending.step == NONE or not any(phrase in ending.message for phrase in _NO_GRAPH):
        return []
    stack = flow.recording.step(ending.step).stack
    made = np.flatnonzero((flow.values.producer != NONE) & (flow.values.producer < ending.step))
    python = PythonFlow(flow.recording.run.sources)
    for value in made[::-1][:1000].tolist() if stack else ():
        name, site = flow.name(value), _site(flow, flow.producer(value))
        if flow.family(flow.producer(value)) in families.SHAPE_ONLY or not flow.is_float(value):
            continue
        if (name and python.mentions(stack[0], name)) or (site and python.reaches(site, stack[0])):
            return [value]
    return []


def _site(flow: Flow, step: int) -> Site | None:
    stack = decode_stack(flow.recording.text(flow.steps.stack[step]))
    return stack[0] if stack else None


class _Search:
    def __init__(self, flow: Flow, starving: list[list[int]], losses: list[int]) -> None:
        self.flow, self.starving = flow, starving
        self.tracked = tracked_rows(flow)
        groups = {value: 1 << n for n, values in enumerate(starving) for value in values}
        self.masks = descendants(flow, groups, self.tracked)
        # A leaf to which autograd does lead was not asked for its gradient.
        self.settled = reduce(or_, (self.masks.get(loss, 0) for loss in losses))
        self.losses = losses

    def findings(self) -> list[Finding]:
        found: dict[object, tuple[_Cut, int]] = {}
        for cut in self._cuts():
            if leaves := self.masks[cut.value] & ~self.settled:
                self.settled |= leaves
                key = _line(self.flow, cut.step)
                first, earlier = found.get(key, (cut, 0))
                found[key] = (first, earlier | leaves)
        return [_finding(self.flow, cut, self._leaves(mask)) for cut, mask in found.values()]

    def _leaves(self, mask: int) -> list[int]:
        names = self.flow.values.name
        groups = (values for n, values in enumerate(self.starving) if mask >> n & 1)
        return [next((v for v in values if names[v] != NONE), values[0]) for values in groups]

    def _is_open(self, value: int) -> bool:
        return bool(self.masks.get(value, 0) & ~self.settled)

    @cached_property
    def _influences(self) -> Column:
        """For each step, whether one of its outputs influences a loss."""
        afresh = starts_afresh(self.flow)
        values = influencing(self.flow, self.losses, afresh)
        made = self.flow.is_output & values[self.flow.operands.value]
        return self.flow.steps_with(made) & ~afresh

    @cached_property
    def _python(self) -> PythonFlow:
        return PythonFlow(self.flow.recording.run.sources)

    def _cuts(self) -> Iterator[_Cut]:
        """The surest first: a float that went on as a tensor, via Python, or as an integer."""
        flow, operands = self.flow, self.flow.operands
        live = np.zeros(len(flow.values), bool)
        live[[value for value in self.masks if self._is_open(value)]] = True
        if not live.any():
            return
        leaving = live[operands.value] & ~self.tracked & ~flow.is_output
        leaving &= has(operands.flags, OperandFlag.REQUIRES_GRAD)
        leaving &= ~flow.steps_of(families.SHAPE_ONLY)[operands.step]
        rows = np.flatnonzero(leaving)
        cuts = list(map(_Cut, operands.step[rows].tolist(), operands.value[rows].tolist()))
        direct = [cut for cut in cuts if self._influences[cut.step]]
        yield from (cut for cut in direct if any(map(flow.is_float, flow.outputs(cut.step))))
        yield from self._through_python(cuts)
        yield from self._rewrapped(live)
        yield from direct

    def _through_python(self, cuts: list[_Cut]) -> Iterator[_Cut]:
        exits = np.flatnonzero(self.flow.steps_of(_TO_PYTHON))
        if not len(exits):
            return
        # What leaves for Python was often detached first, and then copied or reduced.
        origins = {cut.step: cut for cut in cuts}
        tried = set()
        for step in exits.tolist():
            if (line := _line(self.flow, step)) in tried:
                continue
            cut = self._cut_before(step, origins)
            if cut and self._is_open(cut.value):
                tried.add(line)
                if (reentry := self._reentry(step)) != NONE:
                    is_float = self.flow.is_float(self.flow.inputs(step)[0])
                    yield _Cut(step if is_float else cut.step, cut.value, reentry)

    def _cut_before(self, step: int, cuts: dict[int, _Cut]) -> _Cut | None:
        for _ in range(8):
            inputs = self.flow.inputs(step) if step != NONE else []
            # A condition only steers: a branch that is not taken rightly has no gradient.
            if not inputs or self.flow.type(inputs[0]).dtype == "bool":
                return None
            if step in cuts:
                return cuts[step]
            step = self.flow.producer(inputs[0])
        return None

    def _reentry(self, left: int) -> int:
        """A later step that influences a loss, and takes from Python what left at this step."""
        flow = self.flow
        sources = decode_stack(flow.recording.text(flow.steps.stack[left]))[:1]
        later = left + np.flatnonzero(self._takes_from_python[left:] & self._influences[left:])
        for step in later[
            np.sort(np.unique(flow.steps.stack[later], return_index=True)[1])
        ].tolist():
            targets = decode_stack(flow.recording.text(flow.steps.stack[step]))
            if any(self._python.reaches(s, target) for s in sources for target in targets):
                return step
        return NONE

    @cached_property
    def _takes_from_python(self) -> Column:
        """For each step, whether it has a number as an argument, or a tensor from outside."""
        flow = self.flow
        texts = np.unique(flow.steps.arguments)
        numeric = [t for t in texts.tolist() if _HOLDS_A_NUMBER.search(flow.recording.text(t))]
        values = flow.operands.value
        foreign = (flow.values.producer[values] == NONE) & (flow.values.flags[values] == 0)
        return (
            np.isin(flow.steps.arguments, numeric)
            | flow.steps_with(foreign)
            | flow.steps_of(families.FROM_PYTHON)
        )

    def _rewrapped(self, live: Column) -> Iterator[_Cut]:
        """`torch.tensor([a, b])` reads the numbers of `a` and `b` without any operator."""
        flow = self.flow
        made = np.flatnonzero(flow.steps_of(families.FROM_PYTHON) & self._influences)
        candidates = np.flatnonzero(live)
        rows = flow.values.content[candidates]
        single = flow.contents.minimum[rows] == flow.contents.maximum[rows]
        candidates, numbers = candidates[single], flow.contents.minimum[rows[single]]
        for step in made[np.sort(np.unique(flow.steps.stack[made], return_index=True)[1])].tolist():
            site, array = _site(flow, step), flow.array(flow.outputs(step)[0])
            if site is None or array is None or array.dtype.kind != "f":
                continue
            with np.errstate(over="ignore"):
                same = np.isin(numbers.astype(array.dtype), array)
            for value in candidates[same & (flow.values.producer[candidates] < step)].tolist():
                if self._is_open(value) and self._is_written_in(value, site):
                    yield _Cut(step, value)

    def _is_written_in(self, value: int, site: Site) -> bool:
        name = self.flow.name(value).rpartition(".")[2]
        if name and self._python.mentions(site, name):
            return True
        made = self.flow.producer(value)
        source = _site(self.flow, made) if made != NONE else None
        return source is not None and self._python.reaches(source, site)


def _line(flow: Flow, step: int) -> object:
    """All the cuts of one Function, or of one line, are one finding."""
    functions = flow.enclosing(step, ScopeKind.FUNCTION)
    site = flow.recording.scope(functions[0]).site if functions else _site(flow, step)
    return (site.file, site.line) if site else None


def _finding(flow: Flow, cut: _Cut, leaves: list[int]) -> Finding:
    names = [name_of(flow, leaf) for leaf in leaves[:_NAMES_SHOWN]]
    names = [name if name.startswith("`") else "a leaf" for name in names]
    if len(leaves) > len(names):
        names.append(f"{len(leaves) - len(names)} more")
    who = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    verbs = ("influences", "gets") if len(leaves) == 1 else ("influence", "get")
    how, remedy = _explanation(flow, cut)
    message = f"{who} {verbs[0]} the loss but {verbs[1]} no gradient: {how}"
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


def _explanation(flow: Flow, cut: _Cut) -> tuple[str, str]:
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
    if family in _TO_PYTHON:
        return (
            f"{_TO_PYTHON[family]} takes {name} out of autograd",
            "Keep it a tensor: use torch's functions in place of math's or NumPy's, and "
            "torch.stack in place of torch.tensor.",
        )
    if family in families.FROM_PYTHON:
        return (
            f"a new tensor is built from the number in {name}, without its history",
            "Build it with torch.stack, which keeps the history.",
        )
    if family == "detach":
        return (
            f"detach takes {name} out of autograd",
            "Remove the detach (or .data, or torch.tensor(x)). If the leaf is meant to stay fixed, "
            "set requires_grad=False on it.",
        )
    if not has(flow.steps.flags[cut.step], StepFlag.GRAD_ENABLED):
        return (
            f"{operator} reads {name} under no_grad",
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
