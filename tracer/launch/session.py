"""What recording a script and recording a block have in common."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..recorder import Options, Recorder
from ..recording import Run
from ..standin.redirect import stand_in
from ..verify import Verifier
from . import probes
from .eager import compile_runs_eagerly
from .importing import instrumenting_imports
from .ownership import Ownership
from .progress import ProgressLine
from .streams import Tee
from .watch import watching


class Session:
    def __init__(
        self,
        run: Run,
        options: Options,
        ownership: Ownership,
        on_notice: Callable[[str], None] | None,
    ) -> None:
        if probes.is_listening():
            raise RuntimeError("gradwalk is already recording, and recordings cannot be nested")
        run.torch_version, run.verified = str(torch.__version__), bool(options.verify)
        self.recorder = Recorder(options, run, ownership.owns)
        self.progress = ProgressLine(self._status)
        self.tee = Tee(self.recorder.output, self.progress.make_way)
        self.recorder.on_notice = self.tee.aside(on_notice) if on_notice else None
        self._run, self._options, self._ownership = run, options, ownership

    @contextmanager
    def recording(self, watched: Callable[[str], bool] | None) -> Iterator[None]:
        """`watched` picks the files that may have been imported before, and so have no probes."""
        recorder = self.recorder
        verifier = (
            Verifier(recorder, self._options.verify is True) if self._options.verify else None
        )
        if verifier:
            recorder.on_function = verifier.function_called
        with ExitStack() as stack:
            stack.enter_context(compile_runs_eagerly(recorder.notice, not self._run.target))
            stack.enter_context(instrumenting_imports(self._ownership, recorder.notice))
            stack.enter_context(recorder)
            stack.enter_context(stand_in(recorder, verifier))
            stack.enter_context(probes.listening(recorder.python, self._ownership.owns))
            if watched:
                recorder.expect_tracing()
                stack.enter_context(watching(watched, self._ownership.text, recorder.notice))
            yield

    def _status(self) -> str:
        recorder = self.recorder
        if not (recorder.steps_recorded or recorder.training_step):
            return ""
        return (
            f"gradwalk: training step {recorder.training_step:,}, "
            f"{recorder.steps_recorded:,} steps recorded, {recorder.bytes_held / 2**20:,.0f} MiB"
        )
