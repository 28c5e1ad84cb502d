"""The recording file: one zip of JSON, NumPy columns and safetensors. Opening it runs no code."""

import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, get_type_hints

import numpy as np

from .file_archive import Archive, Damaged, RecordingFileError, open_member, write_column
from .file_blobs import SavedBlobs, write_blobs
from .file_checks import check_recording
from .file_json import decode
from .recording import Recording
from .run import Run
from .tables import Table, Tables

__all__ = ["FORMAT", "SUFFIX", "RecordingFileError", "is_recording_file", "load", "save"]

FORMAT = 1
SUFFIX = ".gradwalk"

_HEADER = "gradwalk.json"
_TABLES: dict[str, type[Table]] = get_type_hints(Tables)
_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_NAME_AT = 30

StrPath = str | os.PathLike[str]


def save(recording: Recording, path: StrPath) -> None:
    """A reader sees the old file or the whole new one, even if this process is killed."""
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{os.urandom(6).hex()}{SUFFIX}.partial")
    try:
        with partial.open("xb") as file:
            _write(recording, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: StrPath) -> Recording:
    """Opens a saved recording, or raises `RecordingFileError`. Tensors are read when asked for."""
    archive = _open(path)
    try:
        with archive.reading():
            return _read(archive)
    except BaseException:
        archive.close()
        raise


def is_recording_file(path: StrPath) -> bool:
    """Whether it is meant as a recording, by its name or its first bytes. It may be damaged."""
    try:
        return os.fspath(path).endswith(SUFFIX) or _starts_as_recording(_first_bytes(path))
    except (OSError, ValueError):
        return False


def _write(recording: Recording, file: BinaryIO) -> None:
    documents = {
        _HEADER: {"format": FORMAT},
        "run.json": asdict(recording.run),
        "texts.json": recording.texts,
    }
    with zipfile.ZipFile(file, "w") as archive:
        for name, document in documents.items():
            data = json.dumps(document, default=_plain).encode()
            with open_member(archive, name, len(data)) as member:
                member.write(data)
        for name, table in _TABLES.items():
            for spec in table.columns():
                column = getattr(getattr(recording.tables, name), spec.name)
                write_column(archive, f"{name}/{spec.name}.npy", np.asarray(column, spec.dtype))
        write_blobs(archive, recording.blobs)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)


def _open(path: StrPath) -> Archive:
    name = os.fspath(path)
    try:
        os.stat(path)
        if not os.path.isfile(path):
            raise RecordingFileError(f"cannot read {name}: it is not an ordinary file")
        start = _first_bytes(path)
    except OSError as error:
        raise RecordingFileError(f"cannot read {name}: {error.strerror}") from None
    if not start:
        raise RecordingFileError(f"{name} is empty")
    if not _starts_as_recording(start):
        raise RecordingFileError(f"{name} is not a gradwalk recording")
    return Archive(name)


def _first_bytes(path: StrPath) -> bytes:
    if not os.path.isfile(path):
        # Looking into a pipe would use up its contents.
        return b""
    with open(path, "rb") as file:
        return file.read(_FIRST_NAME_AT + len(_HEADER))


def _starts_as_recording(start: bytes) -> bool:
    return start.startswith(_ZIP_MAGIC) and start[_FIRST_NAME_AT:] == _HEADER.encode()


def _read(archive: Archive) -> Recording:
    version = decode(dict[str, Any], archive.json(_HEADER), _HEADER).get("format")
    if type(version) is not int or version < 1:
        raise Damaged("it has no format version")
    if version > FORMAT:
        raise RecordingFileError(
            f"{archive.name} has format {version}, and this gradwalk reads up to format {FORMAT}: "
            "upgrade gradwalk"
        )
    run = decode(Run, archive.json("run.json"), "run")
    texts = decode(list[str], archive.json("texts.json"), "texts")
    tables = {
        name: table(*(archive.column(f"{name}/{c.name}.npy", c.dtype) for c in table.columns()))
        for name, table in _TABLES.items()
    }
    blobs = SavedBlobs(archive)
    recording = Recording(Tables(**tables), texts, blobs, run)  # pyright: ignore[reportArgumentType]
    check_recording(recording, blobs.sizes)
    return recording
