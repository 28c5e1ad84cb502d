import asyncio

from support import record_case
from support.graphs import recorded
from support.ui import DOUBLING, SMALL, opened, piloted

TWO_PASSES = """
    import torch
    w = torch.tensor(2.0, requires_grad=True)
    def cube(x):
        return x.pow(3)
    for i in range(2):
        for j in range(2):
            y = cube(w)
    y.backward(retain_graph=True)
    y.backward()
"""


@piloted
async def test_it_opens_on_the_finding_and_why_walks_its_chain():
    async with opened(record_case("scan_particle_drag")) as user:
        assert user.where == ("backward", "sqrt", 2)
        assert "NaN" in user.status and "scan_particle_drag.py:12, iteration 2" in user.status
        assert "▶12" in user.text("source")
        assert "0 ÷ 0" in user.text("values")
        born = user.step.id
        await user.press("w")
        assert user.step.id == born and "0 ÷ 0" in user.text("lists")
        await user.press("W")
        assert user.step.id > born
        await user.press("G", "!")
        assert user.step.id == born
        await user.press("g", "c")
        assert user.step.id == born
        await user.press("n", "n")
        assert user.where == ("backward", "mul", 2)
        await user.press("w", "w", "w", "w")
        assert user.step.id == born and "chain ends" in user.status


@piloted
async def test_a_clean_run_opens_on_the_overview():
    async with opened(recorded(DOUBLING)) as user:
        assert user.step.id == 0
        assert "Nothing wrong was found" in user.status
        assert "[Overview]" in user.text() and "3 iterations" in user.text("lists")
        await user.click_on("backward :9", "lists")
        assert user.where == ("backward", "sum")


@piloted
async def test_a_run_that_raised_opens_at_the_failure():
    source = "import torch\na = torch.ones(2, 3)\nb = a @ a\nprint('never')"
    async with opened(recorded(source)) as user:
        assert user.where == ("forward", "mm")
        assert "cannot be multiplied" in user.status
        await user.press("o")
        assert "RuntimeError" in user.text("source")


@piloted
async def test_a_raise_opens_at_its_own_cause_and_not_at_an_earlier_nan():
    async with opened(record_case("rnn_state_buffer")) as user:
        assert user.where == ("forward", "copy_", 3) and "raised RuntimeError" in user.text()
        await user.press("<")
        assert user.step.id == user.session.recording.run.ending.step
    source = "import torch\nw = torch.zeros(1, requires_grad=True)\n(w / 0).backward()\n[][0]"
    async with opened(recorded(source)) as user:
        assert user.step.site.line == 4 and "IndexError" in user.status


@piloted
async def test_stepping_both_ways():
    recording = recorded(DOUBLING)
    async with opened(recording, SMALL) as user:
        await user.press("S")
        assert user.status == "This is the start of the run."
        await user.press("s", "s")
        assert user.where == ("forward", "mul", 0)
        await user.press("]", "]", "[", "n")
        assert user.where == ("forward", "relu", 1)
        assert "iteration 1 of 0–2" in user.text().splitlines()[0]
        await user.press("m")
        assert user.where == ("backward", "relu", 1) and "[Backward]" in user.text()
        await user.press("n")
        assert user.where == ("backward", "mul", 1)
        await user.press("N", "f")
        assert user.where == ("backward", "relu", 0)
        await user.press("m", "F")
        assert user.where == ("forward", "ones")
        await user.press("G")
        assert user.step.id == len(recording) - 1
        await user.press("g", "<")
        assert user.step.id == len(recording) - 1
        await user.press(">")
        assert user.step.id == 0


@piloted
async def test_outer_loops_later_passes_and_the_call_stack():
    async with opened(recorded(TWO_PASSES), at=2) as user:
        assert user.where == ("forward", "pow", 0, 1)
        await user.press("}", "{", "}")
        assert user.where == ("forward", "pow", 1, 1)
        assert "▶4" in user.text("source")
        await user.press("u")
        assert "▶7" in user.text("source")
        await user.press("d", "d")
        assert "innermost" in user.status
        await user.press("m")
        assert "backward :8" in user.text().splitlines()[0]
        await user.press("M")
        assert "backward :9" in user.text().splitlines()[0]


@piloted
async def test_values_lead_to_their_producers_consumers_and_gradients():
    recording = recorded(DOUBLING)
    async with opened(recording, at=4) as user:
        assert user.where == ("forward", "mul", 1)
        await user.press("I")
        assert recording.array(user.session.cursor.value).tolist() == [2.0]
        await user.press("I", "p")
        assert user.where == ("forward", "relu", 0)
        await user.press("P")
        assert "h is read by 3 steps" in user.text()
        await user.press("enter")
        assert user.where == ("forward", "mul", 1)
        await user.press("i")
        assert recording.value(user.session.cursor.value).name == "w"
        await user.press("p")
        assert user.step.id == 0


@piloted
async def test_going_by_number_and_searching():
    async with opened(recorded(DOUBLING)) as user:
        await user.answer(":", "9999")
        assert "There is no step 9999" in user.text()
        await user.enter("3")
        assert user.where == ("forward", "relu", 0)
        await user.answer(":", "i 2")
        assert user.where == ("forward", "relu", 2)
        await user.answer("/", "no such thing")
        assert "Nothing matches" in user.text()
        await user.enter("z")
        assert user.where == ("forward", "mul", 0) and "from the other end" in user.status
        await user.press(";", ";", "'")
        assert user.where == ("forward", "mul", 1)


@piloted
async def test_breakpoints_are_hit_in_both_directions():
    async with opened(recorded(DOUBLING), at=3) as user:
        await user.press("b", "c")
        assert user.where == ("forward", "relu", 1) and "script.py:6" in user.status
        assert "●▶6" in user.text("source")
        await user.press("C")
        assert user.where == ("forward", "relu", 0)
        await user.press("b")
        await user.answer("B", "norm >> 3")
        assert "is not a condition" in user.text()
        await user.enter("norm > 3")
        await user.press("c")
        assert user.where == ("forward", "mul", 1)
        await user.press("6", "enter", "c")
        assert "No breakpoint was hit" in user.status and "(off)" in user.text("lists")
        await user.press("delete")
        assert not user.session.breakpoints


@piloted
async def test_space_plays_up_to_a_breakpoint_and_any_key_pauses():
    async with opened(recorded(DOUBLING), SMALL) as user:
        await user.answer("B", "relu")
        await user.press("space")
        async with asyncio.timeout(60):
            while user.app.navigator.player:
                await asyncio.sleep(0.05)
        assert user.where == ("forward", "relu", 0)
        await user.press("space", "g")
        assert user.app.navigator.player is None and user.step.id == 0


@piloted
async def test_the_status_says_what_was_not_checked():
    source = """
        import threading, torch
        weight = torch.ones(2, requires_grad=True)
        worker = threading.Thread(target=lambda: weight.sum().backward(), name="trainer")
        worker.start()
        worker.join()
    """
    async with opened(recorded(source)) as user:
        assert "No fault found;" in user.status and "trainer" in user.status
