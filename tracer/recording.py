"""A recording as programs see it. `docs/api.md` lists what they may rely on."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Self

from .store import Store
from .store.file import members

if TYPE_CHECKING:
    from .analysis import Finding


class Recording(Store):
    """Everything that one run did. `len(recording)` is its number of steps."""

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(store.tables, store.texts, store.blobs, store.run)

    def __repr__(self) -> str:
        return f"<Recording of {len(self)} steps>"

    def _repr_svg_(self) -> str | None:
        # By name, since the tracer does not depend on the views.
        return import_module("gradwalk.viz.pictures.output.notebook").recording_svg(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the recording file, atomically.

        Raises `OSError` for a read-only file, and for one that is not a recording.
        """
        members.write(self, path)

    def findings(self) -> "list[Finding]":
        """What `gradwalk check` reports, most important first."""
        from .analysis import check  # Late, so that `record` does not pay for it.

        return check(self)


def load(path: str | os.PathLike[str]) -> Recording:
    """Opens a saved recording, or raises `RecordingFileError`. Tensors are read when asked for."""
    return Recording.of(members.read(path))
