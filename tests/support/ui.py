"""Drives the terminal UI through Textual's pilot, and reads its screen."""

import asyncio
from contextlib import asynccontextmanager
from functools import wraps

from textual import events
from textual.geometry import Region
from textual.keys import _character_to_key

from gradwalk.viz.ui.app import Debugger

LARGE, SMALL = (160, 48), (80, 24)

# Worked by hand: h is 1, 2, 4, 8 and the gradient that enters iteration i is 2 ** (3 - i).
DOUBLING = """
    import torch
    w = torch.tensor(2.0, requires_grad=True)
    h = torch.ones(1, requires_grad=True)
    for i in range(3):
        z = h * w
        h = z.relu()
        print("iteration", i)
    loss = h.sum()
    loss.backward()
"""


def piloted(test):
    """Runs an async test."""

    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


@asynccontextmanager
async def opened(recording, size=LARGE, **options):
    async with Debugger(recording, **options).run_test(size=size) as pilot:
        user = User(pilot)
        await user.settle()
        yield user


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.session = pilot, pilot.app, pilot.app.session

    async def settle(self):
        """Waits until nothing is left to do. `Pilot.press` sleeps instead, which is slower."""
        quiet = 0
        while quiet < 2:
            await self.pilot.pause(0)
            nodes = [self.app, *self.app.screen.walk_children(with_self=True)]
            working = any(not worker.is_finished for worker in self.app.workers)
            busy = working or any(node.message_queue_size for node in nodes)
            quiet = 0 if busy else quiet + 1
            if working:
                await asyncio.sleep(0.005)
            if self.app.return_code is not None:
                return

    def send(self, key):
        single = len(key) == 1
        name = _character_to_key(key) if single else key
        self.app.post_message(events.Key(name, key if single else None))

    async def press(self, *keys):
        for key in keys:
            self.send(key)
            await self.settle()

    async def answer(self, key, text):
        """Opens a prompt, types and accepts."""
        await self.press(key)
        await self.enter(text)

    async def enter(self, text):
        self.app.focused.value = text
        await self.settle()
        await self.press("enter")

    async def click(self, x, y):
        await self.pilot.click(offset=(x, y))
        await self.settle()

    async def click_on(self, text, deck=None):
        left, top = self.app.workbench.decks[deck].region.offset if deck else (0, 0)
        lines = self.text(deck).splitlines()
        y = next(y for y, line in enumerate(lines) if text in line)
        await self.click(left + lines[y].index(text), top + y)

    def text(self, deck=None):
        """What the screen shows, or one deck of it."""
        region = self.app.workbench.decks[deck].region if deck else Region(0, 0, *self.app.size)
        strips = self.app.screen._compositor.render_strips()[region.y : region.bottom]
        return "\n".join(strip.crop(region.x, region.right).text for strip in strips)

    @property
    def status(self):
        return self.text().splitlines()[-2].strip()

    @property
    def step(self):
        return self.session.cursor.step

    @property
    def where(self):
        return where(self.session.recording, self.step.id)


def where(recording, step):
    """The phase, the operator (in a backward, the forward's) and the iterations around it."""
    row = recording.step(step)
    op = recording.step(row.origin).op if row.origin >= 0 else row.op
    return (row.phase, op.split(".")[1], *(w.iteration for w in recording.within(row.scope)))
