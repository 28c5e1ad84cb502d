import asyncio
import threading

import pytest
from textual import events
from textual.app import App

from gradwalk.viz.ui.canvas import GraphCanvas
from gradwalk.viz.ui.canvas.follow import Request
from gradwalk.viz.ui.canvas.paint import Painter
from gradwalk.viz.ui.widgets.inks import DARK
from support import record_case, record_source
from support.graphs import TRANSFORMER, iteration, recorded, step_of


class Host(App):
    CSS = "GraphCanvas { width: 1fr; height: 1fr; }"

    def compose(self):
        self.register_theme(DARK)
        self.theme = DARK.name
        self.selected = []
        self.canvas = GraphCanvas()
        yield self.canvas

    def on_jump(self, message):
        self.selected.append(message.position)

    def lines(self):
        return [strip.text for strip in self.canvas.render_lines(self.size.region)]

    def text(self):
        return "\n".join(self.lines())

    def place(self, text):
        return next((line.index(text), y) for y, line in enumerate(self.lines()) if text in line)


def drive(scenario, size=(110, 50)):
    async def run():
        app = Host()
        async with app.run_test(size=size) as pilot:

            async def settle():
                await pilot.pause()
                await app.workers.wait_for_complete()
                await pilot.pause()

            await scenario(app, pilot, settle)

    asyncio.run(run())


def test_it_follows_the_cursor_in_a_small_pane():
    recording = record_case("scan_particle_drag")

    async def scenario(app, pilot, settle):
        for step in range(0, len(recording), 3):
            app.canvas.show(recording, step, "joint")
            await app.workers.wait_for_complete()
            assert "┏" in app.text() or "┗⊕┛" in app.text() or "⊕┓" in app.text(), step

    drive(scenario, (50, 10))


def test_drawings_are_made_off_the_ui_thread_and_the_last_request_wins(monkeypatch):
    recording, threads, make = record_case("scan_particle_drag"), [], Request.make
    monkeypatch.setattr(
        Request, "make", lambda self: threads.append(threading.current_thread()) or make(self)
    )

    async def scenario(app, pilot, settle):
        for nth in range(5):
            app.canvas.show(recording, step_of(recording, "sqrt", nth=nth), "forward")
        await settle()
        assert app.canvas.scene.drawing.scope == iteration(recording, 4)
        app.canvas.show(recording, step_of(recording, "pow", nth=4), "forward")
        assert "┃ pow" in app.text()
        assert len(threads) == 1 and threads[0] is not threading.current_thread()

    drive(scenario)


def test_a_click_selects_a_step_and_a_tag_its_value():
    recording = record_case("scan_particle_drag")

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "div", "backward", 2), "backward")
        await settle()
        await pilot.click(GraphCanvas, app.place("∇pow"))
        await pilot.click(GraphCanvas, app.place("◆drag"))
        await pilot.click(GraphCanvas, (0, 0))
        on_title, on_tag = app.selected
        assert recording.step(on_title.step).origin == step_of(recording, "pow", nth=2)
        assert on_title.value == -1 and recording.value(on_tag.value).name == "drag"

    drive(scenario)


def test_boxes_open_and_close_by_action_and_by_mouse():
    recording = record_case("scan_particle_drag")

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "div", "backward", 2), "backward")
        await settle()
        for action, shown in [
            ("open", "┃ div"), ("close", "┃ ∇sqrt"), ("toggle_open", "┃ div"),
            ("toggle_open", "┃ ∇sqrt"), ("toggle_operators", "▾ ∇pow"),
            ("toggle_operators", "│ ∇pow"),
        ]:  # fmt: skip
            await app.canvas.run_action(action)
            await settle()
            assert shown in app.text(), action
        await pilot.double_click(GraphCanvas, app.place("∇pow"))
        await settle()
        await pilot.click(GraphCanvas, app.place("▾ ∇pow"))
        await settle()
        assert "▾" not in app.text()

    drive(scenario)


def test_a_folded_step_is_named_until_views_are_shown():
    recording = recorded(TRANSFORMER)

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "transpose"), "forward")
        await settle()
        assert "aten.transpose.int" in app.lines()[-1]
        app.canvas.action_toggle_views()
        await settle()
        assert "┏━▼ transpose" in app.text() and "folded" not in app.text()

    drive(scenario)


def test_a_module_that_opened_for_the_cursor_closes_behind_it():
    recording = recorded(TRANSFORMER)

    async def scenario(app, pilot, settle):
        for op, shown in (("bmm", "▾ self_attn"), ("relu", "▸ self_attn")):
            app.canvas.show(recording, step_of(recording, op), "forward")
            await settle()
            assert shown in app.text()

    drive(scenario, (160, 120))


def test_dragging_pans_and_selects_nothing():
    recording = recorded(TRANSFORMER)

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "relu"), "forward")
        await settle()
        x, y = app.place("relu")
        await pilot.mouse_down(GraphCanvas, (x, y))
        for event in (events.MouseMove, events.Click):
            app.canvas.post_message(event(app.canvas, x, y - 3, 0, 0, 1, False, False, False))
        await settle()
        assert app.place("relu") == (x, y - 3) and not app.selected

    drive(scenario, (80, 12))


def test_an_empty_recording_says_so():
    recording = record_source("pass")

    async def scenario(app, pilot, settle):
        for step in (0, -1):
            app.canvas.show(recording, step, "forward")
            await settle()
            await pilot.click(GraphCanvas, (1, 1))
            app.canvas.action_toggle_open()
            assert app.text().strip() == "No operator ran here."

    drive(scenario)


def test_it_pans_within_the_picture_and_centres_again():
    recording = recorded(TRANSFORMER)

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "relu"), "forward")
        await settle()
        for _ in range(30):
            app.canvas.action_pan(0, 1)
        assert "loss = mean" in app.text() and "relu" not in app.text()
        assert app.lines()[-1].strip() == "more ↑"
        app.canvas.action_centre()
        assert app.place("┏━▼ relu")[1] == 4

    drive(scenario, (80, 12))


def test_the_other_halfs_view_shows_the_mirror_of_the_step():
    recording = recorded(TRANSFORMER)

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "relu"), "backward")
        await settle()
        assert "╭╌▼ ∇relu" in app.text() and "┏" not in app.text()

    drive(scenario, (80, 7))


@pytest.mark.parametrize(("owner", "method"), [(Request, "make"), (Painter, "cells")])
def test_a_graph_that_cannot_be_drawn_gives_a_message(monkeypatch, owner, method):
    recording = record_case("scan_particle_drag")

    async def scenario(app, pilot, settle):
        app.canvas.show(recording, step_of(recording, "sqrt"), "forward")
        await settle()
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, lambda *_: 1 / 0)
            app.canvas.show(recording, step_of(recording, "sqrt", nth=1), "forward")
            await settle()
            assert app.text().strip().startswith("This graph could not be drawn: ZeroDivisionError")
        app.canvas.show(recording, step_of(recording, "sqrt", nth=2), "forward")
        await settle()
        assert "┃ speed = sqrt" in app.text() and "could not" not in app.text()

    drive(scenario)
