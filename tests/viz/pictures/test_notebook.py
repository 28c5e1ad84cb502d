import io

import pytest
import torch

from gradwalk.core import differentiate, scan, trace
from gradwalk.viz.pictures.output import notebook
from support import record_case
from support.pictures import texts


def displayed(thing):
    return texts(io.StringIO(thing._repr_svg_()))


def test_a_recording_shows_its_first_finding():
    assert {"∇sqrt · speed", "✗ NaN born"} <= set(displayed(record_case("scan_particle_drag")))


def test_a_graph_and_its_derivatives_show_their_operators():
    def rnn(w, xs):
        return scan(lambda h, x: (torch.tanh(w * h + x), []), torch.zeros(2), xs)[0]

    graph = trace(rnn, torch.ones(2), torch.ones(3, 2))
    gradient = differentiate(graph)
    for thing, forward, backward in [
        (graph, True, False),
        (gradient.joint, True, True),
        (gradient.f, True, False),
        (gradient.df, False, True),
    ]:
        shown = displayed(thing)
        assert any(line.endswith("= tanh") for line in shown) == forward
        assert any(line.startswith("∇tanh") for line in shown) == backward


def test_where_no_picture_can_be_drawn_the_notebook_is_told_why(monkeypatch):
    monkeypatch.setattr(notebook, "_LAYOUT_SECONDS", 1e-6)
    with pytest.warns(UserWarning, match="Graphviz was stopped"):
        assert record_case("scan_particle_drag")._repr_svg_() is None
