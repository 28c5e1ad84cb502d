"""Every number in the demos' tours, against one worked out in plain Python."""

import math
import re
from functools import cache

import numpy as np
import pytest

from gradwalk.viz import ui
from gradwalk.viz.cli import main
from gradwalk.viz.cli.demo import COURSE, EXAMPLES
from gradwalk.viz.tours import load_tour, read_tour
from support import record_file
from support.ui import opened, piloted

NAN = math.nan


def chain_rule():
    return {
        "x": 4, "u": 6, "v": 36, "y": 144, "y.grad": 1, "v.grad": 4, "u.grad": 48,
        "x_in_y.grad": 36, "x_in_u.grad": 72, "x.grad": 6.75 * 4**2,
    }  # fmt: skip


def joint():
    def slope(z):
        return 2 * (math.tanh(z) - 0.25) / math.cosh(z) ** 2

    error = math.tanh(1) - 0.25
    return {
        "samples.iterations": 2, "z": 1, "h": math.tanh(1), "error": error, "square": error**2,
        "error.grad": 2 * error, "h.grad": 2 * error, "z.grad": slope(1),
        "first_share.grad": 2 * slope(1), "second_share.grad": -slope(-0.5),
        "w.grad": 2 * slope(1) - slope(-0.5),
    }  # fmt: skip


def atan2():
    return {
        "x": 4, "y": 3, "angle": math.atan2(3, 4), "y.grad": 4 / 25, "free_x.grad": -3 / 25,
        "railed_y.grad": 4 / 25, "heights.grad": 8 / 25,
        "angle.backward_steps": None, "railed.backward_steps": None,
    }  # fmt: skip


def cond():
    return {
        "a": -2, "b": -2, "taken": -0.5, "masked": -0.5, "above": NAN, "a.grad": 0.25,
        "below.grad": 1, "above.grad": 0, "through_slope.grad": 0.25, "through_sqrt.grad": NAN,
        "b.grad": NAN,
    }  # fmt: skip


def while_loop():
    xs = [1.0]
    while abs(xs[-1] ** 2 - 9) > 1e-3:
        xs.append((xs[-1] + 9 / xs[-1]) / 2)
    entering = xs[-2]
    return {
        "a": 9, "guess": 1, "first": 5, "second": 3.4, "last": 3, "newton.iterations": len(xs) - 1,
        "miss": entering**2 - 9, "slope": 2 * entering, "last.grad": 1,
        "into_last.grad": (1 - 9 / entering**2) / 2, "a.grad": 1 / 6,
        "newton.residual_bytes": None,
    }  # fmt: skip


def scan():
    def run(keep):
        states, slopes = [0.2], []
        for x in [0.9, 0.4, -0.8, 0.6, 0.7, -0.3, 0.8, 0.5, -0.9, 0.3, 0.6, 0.4]:
            candidate = math.tanh(0.5 * states[-1] + x)
            states.append(keep * states[-1] + (1 - keep) * candidate)
            slopes.append(keep + (1 - keep) * 0.5 * (1 - candidate**2))
        return states, slopes

    (states, slopes), (_, gated) = run(keep=0), run(keep=0.9)
    return {
        "rnn.iterations": 12, "start": 0.2, "w": 0.5, "first_state": states[1],
        "last_state": states[-1], "last_state.grad": 1, "memory.grad": 1 - states[-1] ** 2,
        "into_last.grad": slopes[-1], "into_middle.grad": math.prod(slopes[6:]),
        "into_first.grad": math.prod(slopes), "bypass.grad": 0.9,
        "gated_into_last.grad": gated[-1], "gated_into_first.grad": math.prod(gated),
    }  # fmt: skip


def associative_scan():
    inputs = [8, 4, 2, 6, 0, 4, 2, 1]

    def states(span):
        return [np.polyval(inputs[start : start + span], 0.5) for start in range(0, 8, span)]

    def gradients(span):
        return [0.5 ** (8 - end) for end in range(span, 9, span)]

    return {
        "pair_decays": [0.25] * 4, "pair_states": states(2), "half_decays": [0.0625] * 2,
        "half_states": states(4), "whole": states(8), "levels.iterations": 2 * math.log2(8),
        "half_states.grad": gradients(4), "pair_states.grad": gradients(2),
        "inputs.grad": gradients(1),
    }  # fmt: skip


def map_():
    return {
        "tokens.iterations": 3, "first_token": [1, 2], "second_token": [-3, 1],
        "third_token": [4, 0.5], "first_sum": 3, "second_sum": -2, "low_weight.grad": [-3, 1],
        "low_bias.grad": 1, "high_weight.grad": [5, 2.5], "high_bias.grad": 2,
    }  # fmt: skip


def bug_hunt():
    points = np.array([[1.0, 0.5], [-1.0, 0.2], [0.4, -0.9], [-0.3, 0.8], [8.0, -2.0]])
    labels, weights, losses = np.array([1, 0, 1, 0, 1]), np.zeros(2), []
    for _ in range(9):
        logits = points @ weights
        p = 1 / (1 + np.exp(-logits))
        losses.append(-np.log(np.where(labels, p, 1 - p)).mean())
        weights -= points.T @ (p - labels) / 5
    assert np.float32(p[-1]) == 1 or logits[-1] > math.log(2**24)
    rest = 1 - p[:-1]
    return {
        "first_loss": math.log(2), "sound_loss": losses[7], "loss": NAN, "logits": logits,
        "if_yes": [*(labels * np.log(p))[:-1], 0], "wrong_side": 1 - labels,
        "one_minus_p": [*rest, 0], "log_no": [*np.log(rest), -math.inf],
        "if_no": [*((1 - labels[:-1]) * np.log(rest)), NAN],
    }  # fmt: skip


WORKED = dict(
    zip(
        COURSE,
        [chain_rule, joint, atan2, cond, while_loop, scan, associative_scan, map_, bug_hunt],
        strict=True,
    )
)


@cache
def recorded(name, **options):
    return record_file(EXAMPLES / f"{name}.py", **options)


def shown(name, **options):
    """Pairs of a placeholder and the numbers that stand in its place."""
    path = EXAMPLES / f"{name}.toml"
    stops = load_tour(path, recorded(name, **options)).stops
    pairs = []
    for written, stop in zip(read_tour(path).stops, stops, strict=True):
        for part in ("text", "question", "answer"):
            pieces = re.split(r"\{(.*?)\}", getattr(written, part))
            pattern = r"(\[.*?\]|\S+?(?: B)?)".join(map(re.escape, pieces[::2]))
            found = re.fullmatch(pattern, getattr(stop, part)).groups()
            numbers = [[float(x) for x in text.strip("[] B").split(",")] for text in found]
            pairs += zip(pieces[1::2], numbers, strict=True)
    return pairs


@pytest.mark.parametrize(
    ("name", "residuals"), [*((name, "save") for name in COURSE), ("while_loop", "recompute")]
)
def test_the_numbers_are_right(name, residuals):
    worked, pairs = WORKED[name](), shown(name, residuals=residuals)
    assert {placeholder for placeholder, _ in pairs} == worked.keys()
    for placeholder, numbers in pairs:
        if worked[placeholder] is not None:
            expected = np.ravel(worked[placeholder]).tolist()
            assert numbers == pytest.approx(expected, rel=6e-3, nan_ok=True), placeholder


def test_the_mask_prunes_steps():
    numbers = dict(shown("atan2", residuals="save"))
    assert 0 < numbers["railed.backward_steps"][0] < numbers["angle.backward_steps"][0]


def test_recomputing_holds_less_than_saving():
    def held(residuals):
        return dict(shown("while_loop", residuals=residuals))["newton.residual_bytes"][0]

    assert 0 < held("recompute") < held("save")


@pytest.mark.parametrize("name", COURSE)
def test_each_stop_lies_on_its_line_and_in_its_phase(name):
    recording, path = recorded(name, residuals="save"), EXAMPLES / f"{name}.toml"
    for written, stop in zip(read_tour(path).stops, load_tour(path, recording).stops, strict=True):
        step, at = recording.step(stop.step), written.at
        assert step.phase == at.phase
        source = recording.run.sources[step.site.file].splitlines()
        assert at.line in [site.line for site in step.stack] or any(
            source[site.line - 1].strip().startswith(f"{at.name} =") for site in step.stack
        )


@pytest.mark.parametrize("name", COURSE)
@piloted
async def test_the_tour_plays_to_its_end(name):
    recording = recorded(name, residuals="save")
    tour = load_tour(EXAMPLES / f"{name}.toml", recording)
    async with opened(recording, tour=tour) as user:

        def shows(text):
            return "".join(text.split()) in "".join(user.text().replace("│", "").split())

        for stop in tour.stops:
            assert user.step.id == stop.step and shows(stop.text) and shows(stop.question)
            if stop.question:
                assert not shows(stop.answer)
                await user.press(".")
                assert shows(stop.answer) and user.step.id == (stop.answer_step or stop.step)
            await user.press(".")
        assert "last stop" in user.status


@pytest.mark.parametrize("word", ["cond", "4"])
def test_a_demo_opens_by_its_name_or_number(word, monkeypatch):
    opened_with = {}
    monkeypatch.setattr(ui, "require_terminal", lambda: None)
    monkeypatch.setattr(ui, "view", lambda recording, **given: opened_with.update(given))
    assert main(["demo", word]) == 0
    assert opened_with["tour"].title == read_tour(EXAMPLES / "cond.toml").title


def test_the_list_has_every_tour(capsys):
    assert main(["demo"]) == 0
    listed = re.findall(r"^  \d  (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(path.stem for path in EXAMPLES.glob("*.toml"))


def test_an_unknown_demo_is_refused_with_the_choices(capsys):
    assert main(["demo", "scam"]) == 2
    assert "no demo called scam; choose from chain_rule" in capsys.readouterr().err
