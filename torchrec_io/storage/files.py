"""Paths and files, local or remote, behind one interface."""

import errno
import io
import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from crc32c import crc32c

from .. import codec
from ..codec.framing import READ_CHANGED, Check, FileTable, Ranges
from ..codec.interface import Array
from ..errors import CorruptRecordError, printable
from . import cache
from .cache.mirror import Mirror
from .threads import each_file

StrPath: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_SAMPLE = 1024


class Location(ABC):
    """A local path or a URL, where a file, a folder or nothing may be."""

    name: str
    """The path as messages show it: printable, and free of credentials."""
    basename: str
    is_remote: bool

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @abstractmethod
    def open(self) -> "Source | None":
        """Return the file at this location, or None for a folder or nothing."""

    @abstractmethod
    def children(self) -> "list[Location] | None":
        """Return a folder's contents, sorted, or None if this is not a folder."""

    @abstractmethod
    def write(self, content: bytes) -> None:
        """Create or replace the file atomically."""


class Source(ABC):
    """A read-only file, pinned to the version that was opened.

    It holds no descriptor, so it can be pickled and forked.
    """

    read_size: int
    """The efficient size for one sequential read."""
    mirror: Mirror | None = None
    """The local cache of a remote file's bytes."""
    _head: bytes | None = None
    _fingerprint: int | None = None

    def __init__(self, location: Location, size: int, version: int) -> None:
        self.location = location
        self.name = location.name
        self.size = size
        self.version = version
        """Changes when the file is rewritten, and usually when it is copied."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """The key of this file's cache entry."""

    @abstractmethod
    def read_into(self, out: Array, offset: int) -> None:
        """Fill `out` from a range that lies inside the file."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        rest = max(0, self.size - offset)
        out = np.empty(rest if size is None else min(size, rest), np.uint8)
        if len(out):
            self.read_into(out, offset)
        return out.tobytes()

    # Not cached_property: on Python 3.11 its one lock would have files opened one at a time.
    @property
    def head(self) -> bytes:
        if self._head is None:
            self._head = self.read(0, _SAMPLE)
        return self._head

    @property
    def fingerprint(self) -> int:
        """A checksum of the first and last kilobyte. Unlike `version`, it survives a copy."""
        if self._fingerprint is None:
            self._fingerprint = self.checksum_of_ends(
                lambda offset, size: self.read(offset, size) if offset else self.head
            )
        return self._fingerprint

    def checksum_of_ends(self, read: Callable[[int, int], bytes]) -> int:
        tail = read(max(_SAMPLE, self.size - _SAMPLE), _SAMPLE)
        return crc32c(tail, crc32c(read(0, _SAMPLE)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name not in ("_head", "_table")}

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise if the file has changed. A remote file is revalidated only now and then."""

    def changed(self) -> CorruptRecordError:
        return CorruptRecordError(
            f"{self.name} has changed since it was opened, when it had {self.size:,} bytes. "
            "Create the dataset again to read the new contents."
        )


def open_each(locations: list[Location]) -> list[Source | None]:
    """Open each location, concurrently if any is remote. None stands for no file."""
    return each_file(lambda at: at.open(), locations, any(at.is_remote for at in locations))


def decode_text(content: bytes) -> str:
    """Decode a text file as editors and shells save it: with a BOM or not, even as UTF-16."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()


class LocalPath(Location):
    is_remote = False

    def __init__(self, path: str, absolute: str | None = None) -> None:
        self._given = path
        # Made absolute now, so that a later chdir changes nothing.
        self.path = absolute or os.path.join(os.getcwd(), os.path.expanduser(path))
        self.name = printable(path or ".")
        self.basename = os.path.basename(path)

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(os.path.dirname(self._given), os.path.dirname(self.path))

    def __truediv__(self, name: str) -> "LocalPath":
        return LocalPath(os.path.join(self._given, name), os.path.join(self.path, name))

    def open(self) -> "LocalFile | None":
        try:
            found = os.stat(self.path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                raise
            if os.path.islink(self.path):
                raise FileNotFoundError(f"{self.name} is a link to a missing file.") from None
            return None
        if stat.S_ISDIR(found.st_mode):
            return None
        if not stat.S_ISREG(found.st_mode):
            raise OSError(f"{self.name} is a pipe or a device. Only regular files can be read.")
        return LocalFile(self, found.st_size, found.st_mtime_ns)

    def children(self) -> list[Location] | None:
        if not os.path.isdir(self.path):
            return None
        return [self / name for name in sorted(os.listdir(self.path))]

    def write(self, content: bytes) -> None:
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with cache.replacing(Path(self.path)) as file:
            file.write(content)


class LocalFile(Source):
    read_size = 1 << 18
    location: LocalPath
    _table: FileTable | None = None

    @property
    def identity(self) -> str:
        return os.path.realpath(self.location.path)

    @property
    def table(self) -> FileTable:
        self._table = self._table or FileTable([(self.location.path, self.size, self.version)])
        return self._table

    def check_unchanged(self) -> None:
        now = os.stat(self.location.path)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.version):
            raise self.changed()

    def read_into(self, out: Array, offset: int) -> None:
        ranges = Ranges(self.table, *np.array([[0], [offset], [len(out)]], np.int64))
        status, _ = codec.active().read(ranges, Check.NOTHING, out)
        if status:
            raise self.error_for(status)

    def error_for(self, status: int) -> Exception:
        """Return the exception for a status that an engine's `read` gave for this file."""
        if status == READ_CHANGED:
            return self.changed()
        return OSError(status, os.strerror(status), self.name)
