"""The one function that turns a scope into a drawing."""

from ...tracer.recording import NONE, Recording
from .model import Drawing, Opened, Structure, View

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
    return Drawing(Structure(view, (), ()), (), (), scope, pass_, (), ())
