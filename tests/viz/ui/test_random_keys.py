import os
import random

import pytest

from gradwalk.viz.ui.keys import ALL_COMMANDS
from support import CASES, record_case
from support.ui import LARGE, SMALL, opened, piloted

NAMES = sorted(path.stem for path in CASES.glob("*.py"))
PANE_KEYS = [
    "up",
    "down",
    "left",
    "right",
    "enter",
    "pageup",
    "pagedown",
    "home",
    "end",
    "tab",
    "shift+tab",
    "delete",
    "(",
    ")",
]
# Quitting ends the walk, and exporting has tests of its own.
KEYS = [key for c in ALL_COMMANDS for key in c.keys if key not in ("q", "e")] + PANE_KEYS * 2
ANSWERS = ["", "0", "7", "i 1", "t 1", "nan", "op mul", "norm >", ":, 0", "[b]", "_", "h", "1/0"]
# For a longer hunt: RANDOM_KEYS=2000 pytest tests/viz/ui/test_random_keys.py
PRESSES = int(os.environ.get("RANDOM_KEYS", "30"))


@pytest.mark.parametrize("name", NAMES)
@piloted
async def test_random_keys_and_clicks_never_crash(name, tmp_path, monkeypatch):
    recording = record_case(name)
    monkeypatch.chdir(tmp_path)
    chance = random.Random(f"{name} {PRESSES}")
    async with opened(recording, chance.choice([LARGE, SMALL])) as user:
        app = user.app
        for _ in range(PRESSES):
            roll = chance.random()
            if len(app.screen_stack) > 1 or hasattr(app.focused, "value"):
                if hasattr(app.focused, "value") and type(app.screen).__name__ != "CommandPalette":
                    await user.enter(chance.choice(ANSWERS))
                await user.press("escape")
            elif roll < 0.15:
                await user.click(
                    chance.randrange(app.size.width), chance.randrange(app.size.height - 1)
                )
            elif roll < 0.18:
                await user.pilot.resize_terminal(*chance.choice([LARGE, SMALL, (121, 31), (20, 6)]))
                await user.settle()
            else:
                await user.press(chance.choice(KEYS))
            assert app.return_code is None
            assert 0 <= user.step.id < len(recording)
