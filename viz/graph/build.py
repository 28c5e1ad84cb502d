"""The one function that turns a scope into a drawing."""

from ...tracer.recording import Recording
from ...tracer.store import NONE
from .assemble import Assembly
from .ends import add_inputs, add_outputs, choose_wires, name_carries
from .entries import Contents
from .facts import Facts
from .model import Drawing, Opened, Structure, View
from .places import choose_pass
from .plan import Plan
from .wiring import Wiring

_AUTOMATIC = Opened()


def draw(
    recording: Recording,
    scope: int,
    view: View,
    *,
    pass_: int = NONE,
    opened: Opened = _AUTOMATIC,
    step: int = NONE,
) -> Drawing:
    """Draws any row of a scope. A backward row or a pass also says which pass is meant.

    A loop inside the scope is rolled: one iteration is drawn, and the others fold into a node
    before it and one after. A loop that is itself the scope shows a box for each iteration. Where
    a scope holds too much, a window is drawn. `step` chooses the iteration, the window and, if
    it is not given, the pass.
    """
    if not 0 <= step < len(recording):
        step = NONE
    if pass_ == NONE:
        pass_ = choose_pass(recording, scope, step)
    scope = int(recording.tables.scopes.original[scope])
    facts = Facts(recording)
    carries = name_carries(facts, scope)
    plan = Plan(facts, scope, view, pass_, opened, step)
    parts = plan.parts()
    if parts and all(part.folded or part.open for part in parts):
        for part in parts:
            part.folded = False

    wiring = Wiring(facts, parts)
    inputs = add_inputs(facts, wiring, plan.root, carries)
    outputs = add_outputs(
        facts, wiring, plan.root, Contents(recording, plan.halves[0]).ranges, carries
    )
    drawn = [*inputs, *(part for part in parts if not part.folded), *outputs]
    wires = choose_wires(facts, wiring, drawn, view == "joint")
    made = Assembly(facts, wiring, drawn, wires, pass_)

    notes = []
    if view != "forward" and not any(part.backward for part in parts):
        notes.append("No backward pass went through here.")
    elif not parts:
        notes.append("No operator ran here.")
    if plan.windowed:
        notes.append("There are too many steps to draw at once, so some are left out.")
    structure = Structure(view, tuple(made.nodes), tuple(made.edges))
    marks, flows, spans = tuple(made.marks), tuple(made.flows), tuple(made.spans())
    return Drawing(structure, marks, flows, scope, pass_, tuple(notes), spans)
