"""Records the body of a `with` statement."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..recorder.options import Options, StopRun
from ..recording import Recording, Run
from ..signals import signals_raised
from .ending import describe, remove_our_frames
from .ownership import Ownership
from .session import Session


class _Unfinished(Recording):
    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return "<Recording in progress>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a recording has no {name} until its `with record()` block has ended")


@contextmanager
def record_block(options: Options) -> Iterator[Recording]:
    run = Run(directory=os.getcwd())
    ownership = Ownership(run, options.include)
    session, recording = Session(run, options, ownership, None), _Unfinished()
    try:
        with (
            signals_raised(fatal=False),
            session.tee.attached(),
            session.recording(ownership.is_users),
        ):
            yield recording
    except BaseException as error:
        remove_our_frames(error)
        describe(error, run.ending)
        if not isinstance(error, StopRun):
            raise
    finally:
        recording.__class__ = Recording  # pyright: ignore[reportAttributeAccessIssue]
        session.recorder.finish(into=recording)
