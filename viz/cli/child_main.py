"""The child's side of `record_apart`. The two meet in a private folder."""

import ctypes
import json
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...tracer.launch import LaunchError, run_script
from ...tracer.launch.ending import exit_status
from ...tracer.recorder.options import Options
from .console import say_to

if TYPE_CHECKING:
    from ...tracer.recording import Recording

REQUEST, RECORDING, REFUSAL = "request.json", "run.gradwalk", "refusal.json"

_SET_PARENT_DEATH_SIGNAL = 1


def main(place: str) -> int:
    if sys.platform == "linux":
        # Whoever kills gradwalk means the script, and SIGKILL cannot be passed on.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    folder = Path(place)
    request = json.loads((folder / REQUEST).read_text())
    (folder / REQUEST).unlink()
    fields: dict[str, Any] = request["options"]
    fields.update({name: tuple(items) for name, items in fields.items() if type(items) is list})
    options = Options(**fields)

    def refuse(problem: str) -> None:
        (folder / REFUSAL).write_text(json.dumps(problem))

    def keep(recording: "Recording") -> None:
        try:
            recording.save(folder / RECORDING)
        except OSError as error:
            refuse(f"cannot keep the recording in {folder.parent}: {error.strerror}; set TMPDIR")

    say = partial(say_to, sys.stderr)
    try:
        return exit_status(run_script(request["target"], request["arguments"], options, keep, say))
    except LaunchError as error:
        refuse(str(error))
        return 2
