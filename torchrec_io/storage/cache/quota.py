"""Keeping the cache within its bound.

A file gets its whole size, as a hole, before a byte of it is written. So the folder itself says how
much is spoken for, whoever is writing and whoever was killed.
"""

import os
import re
import shutil
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import locks

_UNIT = 4096  # What a file is rounded up to on disk, and what a folder takes.
# Only files with our names, in folders with our names, are touched: the folder may hold others.
_ENTRY = re.compile("[0-9a-f]{32}")
_PARTIAL = re.compile(r"\.[0-9a-f]{8}-[0-9a-f]{16}\.partial")
_LEDGER = struct.Struct("<qqd")  # The room that is left, under which bound, counted when.
_LEDGER_NAME, _LOCK_NAME = ".torchrec_io-room", ".torchrec_io-lock"
_LEDGER_SECONDS = 5
_IN_USE_SECONDS = 60
_ABANDONED_SECONDS = 15 * 60  # Longer than a writer waits for a store.
_DAY = 24 * 3600


class Kind(IntEnum):
    """What a file holds, by how badly a run needs it."""

    BYTES = 0
    INFLATED = 1
    INDEX = 2


_NAMES = {
    Kind.BYTES: re.compile(r"(bytes-1-(once-)?|copy-|once-)[0-9a-f]+"),  # 0.1 wrote the last two.
    Kind.INFLATED: re.compile(r"inflated--?[0-9a-f]+-[0-9a-f]{8}"),
    Kind.INDEX: re.compile(r"index|steps|text-[0-9a-f]{16}"),
}


class Tenant:
    """A dataset, as one of those that share the cache.

    It never evicts its own files for more of the same: an epoch reads everything once, so it would
    only ever evict what it is about to need.
    """

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.entries = frozenset(folder.name for folder in folders)
        self._yields_until = 0.0

    def was_evicted(self) -> None:
        """Leave what others are using alone for a while, or two jobs would take turns to evict."""
        self._yields_until = time.time() + _IN_USE_SECONDS

    def may_evict(self, file: "_File", kind: Kind, now: float) -> bool:
        idle = now - file.used_at
        if file.kind is None:
            return idle > _ABANDONED_SECONDS
        if file.path.parent.name in self.entries:
            return file.kind < kind
        if file.kind is Kind.INDEX:  # It is small, and takes a pass over the data to make again.
            return idle > _DAY
        return now > self._yields_until or idle > _IN_USE_SECONDS


class _File(NamedTuple):
    used_at: float
    path: Path
    kind: Kind | None
    """None while it is being written."""
    size: int
    unwritten: int


def bound() -> int | None:
    text = os.environ.get("TORCHREC_IO_CACHE_BYTES", "").strip()
    if not text:
        return None
    with suppress(ValueError, OverflowError):
        if 0 <= (size := int(float(text))) < 2**62:
            return size
    raise ValueError(
        f"TORCHREC_IO_CACHE_BYTES must be a number of bytes, such as 200e9, not {text!r}."
    )


def grow(
    file: BinaryIO, folder: Path, size: int, kind: Kind, tenant: Tenant, least: int = 0
) -> int:
    """Extend a file of the entry `folder` to `size`, evicting as need be. Returns its size.

    Short of room, it is extended as far as can be if that is at least `least`, and else not at all.
    """
    root, limit = folder.parent, bound()
    with locks.holding(root / _LOCK_NAME, patience=10):
        before = os.fstat(file.fileno()).st_size
        if before >= size:
            return before
        wanted = _rounded(size) - _rounded(before)
        if before == 0:  # Its folder may be new too.
            wanted += _UNIT
        room, counted_at = _read_ledger(root, limit)
        # Where indexes are over the bound already, counting for each of thousands would not help.
        if counted_at is None or (room < wanted and not (kind is Kind.INDEX and room < 0)):
            room, counted_at = _make_room(root, limit, wanted, kind, tenant), time.time()
        # The last tenth of the disk is kept free of all that a run can do without.
        leeway = _disk(root)[0] // 10 if limit is None and kind is Kind.INFLATED else 0
        short = 0 if kind is Kind.INDEX else _rounded(max(0, wanted - room - leeway))
        is_granted = size - short >= max(least or size, before + 1)
        granted = wanted - short if is_granted else 0
        _write_ledger(root, room - granted, limit, counted_at)
        return file.truncate(size - short) if is_granted else before


def evictable(root: Path, tenant: Tenant) -> int:
    """Return how much of the disk could be freed for inflated copies."""
    now, kind = time.time(), Kind.INFLATED
    return sum(f.size - f.unwritten for f in _survey(root)[0] if tenant.may_evict(f, kind, now))


def _make_room(root: Path, limit: int | None, wanted: int, kind: Kind, tenant: Tenant) -> int:
    """Evict, least recently used first, until there is room or nothing may go. Returns the room."""
    (files, folders), (total, free), now = _survey(root), _disk(root), time.time()
    room = free - sum(file.unwritten for file in files)
    if limit is None:
        room -= total // 10
    else:
        room = min(room, limit - _UNIT * (folders + 2) - sum(file.size for file in files))
    for file in sorted(files, key=lambda file: file.used_at):
        if room >= wanted:
            break
        # On a disk that is nearly full anyway, copies that are in use should not evict each other.
        can_squeeze_in = limit is None and kind > Kind.BYTES and room + total // 10 >= wanted
        if can_squeeze_in and file.kind is Kind.INFLATED and now - file.used_at < _DAY:
            continue
        if tenant.may_evict(file, kind, now):
            with suppress(OSError):
                file.path.unlink(missing_ok=True)
                room += file.size
    return room


def _survey(root: Path) -> tuple[list[_File], int]:
    """Return the files that take room, and the number of entries. Removes long-empty ones."""
    files, folders, now = [], 0, time.time()
    for folder in _listing(root):
        with suppress(OSError):
            if not _ENTRY.fullmatch(folder.name) or not folder.is_dir(follow_symlinks=False):
                continue
            used_at = folder.stat().st_mtime
            held = list(_files_in(folder.path, used_at))
            if not held and now - used_at > _DAY:
                _remove_if_empty(folder.path)
                continue
            files += held
            folders += 1
    return files, folders


def _remove_if_empty(folder: str) -> None:
    entries = _listing(folder)
    if all(e.name.startswith(("lock", "bytes-1-")) and not e.stat().st_size for e in entries):
        for entry in entries:
            os.unlink(entry)
        os.rmdir(folder)


def _files_in(folder: str, used_at: float) -> Iterator[_File]:
    for entry in _listing(folder):
        kind = next((kind for kind, name in _NAMES.items() if name.fullmatch(entry.name)), None)
        if kind is None and not _PARTIAL.fullmatch(entry.name):
            continue
        try:
            found = entry.stat(follow_symlinks=False)
        except OSError:
            continue
        if size := _rounded(found.st_size):
            unwritten = max(0, size - 512 * getattr(found, "st_blocks", size))
            at = found.st_mtime if kind is None else used_at
            yield _File(at, Path(entry.path), kind, size, unwritten)


def _listing(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _read_ledger(root: Path, limit: int | None) -> tuple[int, float | None]:
    """Return the room that is left and when it was counted, or None for that if it is not recent.

    The ledger spares each writer a count of its own, which takes a look at every file.
    """
    with suppress(OSError, struct.error):
        room, under, counted_at = _LEDGER.unpack((root / _LEDGER_NAME).read_bytes())
        is_recent = 0 <= time.time() - counted_at < _LEDGER_SECONDS
        if is_recent and under == (-1 if limit is None else limit):
            return room, counted_at
    return 0, None


def _write_ledger(root: Path, room: int, limit: int | None, counted_at: float) -> None:
    # Not truncated first, which some file systems answer by flushing the file.
    with (
        suppress(OSError),
        open(os.open(root / _LEDGER_NAME, os.O_RDWR | os.O_CREAT, 0o666), "wb") as file,
    ):
        file.write(_LEDGER.pack(room, -1 if limit is None else limit, counted_at))


def _disk(root: Path) -> tuple[int, int]:
    """Return the disk's size and its free space, both without the superuser's reserve, as `df`."""
    usage = shutil.disk_usage(root)
    return usage.used + usage.free, usage.free


def _rounded(size: int) -> int:
    return -(-size // _UNIT) * _UNIT
