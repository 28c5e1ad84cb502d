"""The zip around a recording. No declared size is believed before it is checked."""

import json
import os
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError

from ..tables import Column
from .destination import RecordingFileError, starts_as_recording

JSON_LIMIT = 1 << 30
COLUMN_LIMIT = 1 << 34

_COLUMN_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00.."
    rb"\{'descr': '(...)', 'fortran_order': False, 'shape': \((\d{1,30}),\), \} *\n",
    re.DOTALL,
)
_UNREADABLE = (
    zipfile.BadZipFile, EOFError, NotImplementedError, OverflowError, RuntimeError, ValueError,
    SafetensorError, struct.error,
)  # fmt: skip


class Damaged(Exception):
    """Says what is wrong; `Archive.reading` adds the file's name."""


def open_member(archive: zipfile.ZipFile, name: str, size: int) -> IO[bytes]:
    """Members carry no date, so that the same recording gives the same bytes."""
    info = zipfile.ZipInfo(name)
    info.file_size, info.external_attr = size, 0o644 << 16
    return archive.open(info, "w")


def write_column(archive: zipfile.ZipFile, name: str, column: Column) -> None:
    with open_member(archive, name, column.nbytes) as member:
        np.lib.format.write_array(member, column, version=(1, 0), allow_pickle=False)


class Archive:
    """Holds the file open, so it stays readable when it is replaced or deleted."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self.reading():
            self._size = os.path.getsize(name)
            if not os.path.isfile(name):
                raise RecordingFileError(f"cannot read {name}: it is not an ordinary file")
            if not self._size:
                raise RecordingFileError(f"{name} is empty")
            if not starts_as_recording(name):
                raise RecordingFileError(f"{name} is not a gradwalk recording")
            try:
                self._zip = zipfile.ZipFile(name)
            except zipfile.BadZipFile:
                raise RecordingFileError(
                    f"{name} is truncated or damaged: its table of contents is unreadable"
                ) from None

    def close(self) -> None:
        self._zip.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, *_UNREADABLE) as error:
            cause = str(error) or "it ends too soon"
            raise RecordingFileError(f"{self.name} is damaged: {cause}") from None
        except OSError as error:
            raise RecordingFileError(f"cannot read {self.name}: {error.strerror}") from None
        except MemoryError:
            raise RecordingFileError(
                f"{self.name} is too large for this machine's memory"
            ) from None

    def require(self, member: str, limit: int) -> zipfile.ZipInfo:
        try:
            info = self._zip.getinfo(member)
        except KeyError:
            raise Damaged(f"it lacks {member}") from None
        self._within_limit(member, info.file_size, limit)
        if info.compress_type != zipfile.ZIP_STORED:
            raise Damaged(f"{member} is compressed, which the format does not allow")
        if not 0 <= info.header_offset <= self._size - max(info.file_size, info.compress_size):
            raise Damaged(f"{member} reaches beyond the end of the file")
        return info

    def read(self, member: str, limit: int) -> bytes:
        """The zip's checksum is verified."""
        return self._zip.read(self.require(member, limit))

    def json(self, member: str) -> Any:
        data = self.read(member, JSON_LIMIT)
        try:
            return json.loads(data)
        except (RecursionError, ValueError):
            raise Damaged(f"{member} is not JSON") from None

    def column(self, member: str, dtype: np.dtype[Any]) -> Column:
        """`np.load` would allocate whatever the header declares, and then copy the data."""
        data = self.read(member, COLUMN_LIMIT)
        header = _COLUMN_HEADER.match(data)
        if not header or header[1] != dtype.str.encode():
            raise Damaged(f"{member} is not a column of {dtype.name}")
        declared = int(header[2]) * dtype.itemsize
        self._within_limit(member, declared, COLUMN_LIMIT)
        if declared != len(data) - header.end():
            raise Damaged(f"{member} is not as long as it declares")
        return np.frombuffer(data, dtype, offset=header.end())

    def _within_limit(self, member: str, size: int, limit: int) -> None:
        if size > limit:
            raise RecordingFileError(
                f"{self.name} is oversized: {member} declares {size:,} bytes, "
                f"and the limit is {limit:,}"
            )
