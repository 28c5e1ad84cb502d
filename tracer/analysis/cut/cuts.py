"""Finds leaves that need a gradient and influence a loss, but never get one."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from ...store import (
    NONE,
    Column,
    Ending,
    OperandFlag,
    ScopeFlag,
    ScopeKind,
    Site,
    StepFlag,
    ValueFlag,
    decode_stack,
)
from ..explain import families
from ..finding import Finding
from ..flow import Flow, has
from .escapes import PythonFlow
from .influence import descendants, influencing, starts_afresh, tracked_rows
from .reasons import TO_PYTHON, Cut, cut_finding, graphless_finding
from .starving import awaited, in_optimizer, starving_leaves

_NO_GRAPH = ("does not require grad and does not have a grad_fn", "have been used in the graph")
_HOLDS_A_NUMBER = re.compile(r'(?<!"tensor": )\b\d')


def find_cuts(flow: Flow) -> tuple[list[Finding], list[Finding]]:
    """The cuts that made the script raise, and the others."""
    starving = starving_leaves(flow)
    refused = _refused_loss(flow)
    losses = flow.ports.primal[flow.loss_ports].tolist() + refused
    if not starving or not losses:
        return [], []
    search = _Search(flow, starving, losses)
    findings = search.findings() + search.graphless_passes(refused)
    ending = flow.recording.run.ending
    if refused or (ending.kind == "raised" and _uses_a_missing_gradient(ending)):
        return findings, []
    if ending.kind in ("finished", "exited"):
        return [], findings
    # A later pass might have given the gradient, as a GAN's second does.
    return [], [
        replace(
            cut,
            kind="undecided",
            severity="note",
            message=f"until the run ended early, {cut.message}",
        )
        for cut in findings
    ]


def _uses_a_missing_gradient(ending: Ending) -> bool:
    return "NoneType" in ending.message or bool(re.search(r"assert .*\.grad\b", ending.traceback))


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
        found: dict[object, tuple[Cut, int]] = {}
        blocks: dict[int, object] = {}
        for cut in self._cuts():
            if leaves := self.masks[cut.value] & ~self.settled:
                self.settled |= leaves
                key = _line(self.flow, cut.step)
                if not has(self.flow.steps.flags[cut.step], StepFlag.GRAD_ENABLED):
                    # One no_grad block is one cause, however many lines it holds.
                    key = blocks.setdefault(int(self._tracked_so_far[cut.step]), key)
                first, earlier = found.get(key, (cut, 0))
                found[key] = (first, earlier | leaves)
        return [cut_finding(self.flow, cut, self._leaves(mask)) for cut, mask in found.values()]

    def graphless_passes(self, refused: list[int]) -> list[Finding]:
        """A gradient that a later loss is computed from has no history without `create_graph`."""
        flow = self.flow
        # An attack or a sampler uses such a gradient on purpose.
        owed = -1 if refused else self._awaited
        roots = [(int(flow.ports.scope[r]), int(flow.ports.primal[r])) for r in flow.loss_ports]
        behind = [(p, root) for p, root in roots if self.masks.get(root, 0) & owed]
        if not behind:
            return []
        scopes, so_far = flow.scopes, np.append(0, np.cumsum(self._influences))
        used = so_far[scopes.stop] > so_far[scopes.first]
        final = [root for p, root in roots if not used[p]] + refused
        owed &= ~reduce(or_, (self.masks.get(root, 0) for root in final), 0)
        reaching = influencing(flow, final, self._afresh)
        owed &= sum(1 << n for n, leaf in enumerate(self.starving) if reaching[leaf].any())
        findings = []
        for pass_, root in behind:
            leaves = self.masks[root] & owed
            if leaves and not has(scopes.flags[pass_], ScopeFlag.CREATE_GRAPH):
                owed &= ~leaves
                findings.append(graphless_finding(flow, pass_, self._leaves(leaves)))
        return findings

    def _leaves(self, mask: int) -> list[int]:
        names = self.flow.values.name
        groups = (values for n, values in enumerate(self.starving) if mask >> n & 1)
        return [next((v for v in values if names[v] != NONE), values[0]) for values in groups]

    def _is_open(self, value: int) -> bool:
        return bool(self.masks.get(value, 0) & ~self.settled)

    @cached_property
    def _influences(self) -> Column:
        """For each step, whether one of its outputs influences a loss."""
        values = influencing(self.flow, self.losses, self._afresh)
        made = self.flow.is_output & values[self.flow.operands.value]
        return self.flow.steps_with(made) & ~self._afresh

    @cached_property
    def _afresh(self) -> Column:
        return starts_afresh(self.flow)

    @cached_property
    def _awaited(self) -> int:
        return awaited(self.flow, self.starving)

    @cached_property
    def _tracked_so_far(self) -> Column:
        """For each step, how many so far ran with gradients enabled."""
        return np.cumsum(has(self.flow.steps.flags, StepFlag.GRAD_ENABLED))

    @cached_property
    def _python(self) -> PythonFlow:
        return PythonFlow(self.flow.recording.run.sources)

    def _cuts(self) -> Iterator[Cut]:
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
        cuts = list(map(Cut, operands.step[rows].tolist(), operands.value[rows].tolist()))
        direct = [cut for cut in cuts if self._influences[cut.step]]
        yield from (cut for cut in direct if any(map(flow.is_float, flow.outputs(cut.step))))
        yield from self._through_python(cuts)
        yield from self._rewrapped(live)
        yield from direct
        yield from self._into_other_leaves(cuts)

    def _into_other_leaves(self, cuts: list[Cut]) -> Iterator[Cut]:
        """`nn.Parameter(f(x))` is only a starting value, unless a gradient for `x` is awaited."""
        flow = self.flow
        if not any(self.masks[cut.value] & self._awaited & ~self.settled for cut in cuts):
            return
        reaching = influencing(flow, self.losses, has(flow.steps.flags, StepFlag.BACKWARD))
        influences = flow.steps_with(flow.is_output & reaching[flow.operands.value])
        influences &= ~has(flow.steps.flags, StepFlag.BACKWARD)
        held = in_optimizer(flow)
        for cut in cuts:
            # A copy of a leaf that no optimizer holds is a new variable, and meant to be.
            is_copy = has(flow.values.flags[cut.value], ValueFlag.LEAF) and not held[cut.value]
            if influences[cut.step] and not is_copy and self.masks[cut.value] & self._awaited:
                yield cut._replace(into_leaf=True)

    def _through_python(self, cuts: list[Cut]) -> Iterator[Cut]:
        exits = np.flatnonzero(self.flow.steps_of(TO_PYTHON))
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
                    yield Cut(step if is_float else cut.step, cut.value, reentry)

    def _cut_before(self, step: int, cuts: dict[int, Cut]) -> Cut | None:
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
            targets = flow.recording.step(step).stack
            if any(self._python.reaches(s, target) for s in sources for target in targets):
                return step
        return NONE

    @cached_property
    def _takes_from_python(self) -> Column:
        """For each step, whether it has a number as an argument, or a tensor from outside."""
        flow = self.flow
        texts: list[int] = np.unique(flow.steps.arguments).tolist()
        numeric = [t for t in texts if _HOLDS_A_NUMBER.search(flow.recording.text(t))]
        values = flow.operands.value
        foreign = (flow.values.producer[values] == NONE) & (flow.values.flags[values] == 0)
        return (
            np.isin(flow.steps.arguments, numeric)
            | flow.steps_with(foreign)
            | flow.steps_of(families.FROM_PYTHON)
        )

    def _rewrapped(self, live: Column) -> Iterator[Cut]:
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
                    yield Cut(step, value)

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
