"""The cache's size quota, and least-recently-used eviction.

A file reserves its whole size, as a sparse hole, before a byte of it is written. So a scan of the
folder shows how much is reserved, whoever is writing and whoever was killed.
"""

import os
import re
import shutil
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import locks

_UNIT = 4096  # What a file is rounded up to on disk, and what a folder takes.
# Only files with our names, in folders with our names, are touched: the folder may hold others.
_ENTRY = re.compile("[0-9a-f]{32}")
_PARTIAL = re.compile(r"\.[0-9a-f]{8}-[0-9a-f]{16}\.partial")
_MAY_BE_EMPTY = ("lock", "bytes-1-")
_LEDGER = struct.Struct("<qqd")  # Available bytes, the quota then, and the time of the scan.
_LEDGER_NAME, _LOCK_NAME = ".torchrec_io-room", ".torchrec_io-lock"
_LEDGER_SECONDS = 5
_IN_USE_SECONDS = 60
_ABANDONED_SECONDS = 15 * 60  # Longer than a writer waits for a store.
_DAY = 24 * 3600


class Kind(IntEnum):
    """What a cache file holds, from the lowest priority to the highest."""

    BYTES = 0
    INFLATED = 1
    INDEX = 2


_NAMES = {
    Kind.BYTES: re.compile(r"(bytes-1-(once-)?|copy-|once-)[0-9a-f]+"),  # 0.1 wrote the last two.
    Kind.INFLATED: re.compile(r"inflated--?[0-9a-f]+-[0-9a-f]{8}"),
    Kind.INDEX: re.compile(r"index|steps|text-[0-9a-f]{16}|lengths-[0-9a-f]{16}\.index"),
}


class Tenant:
    """One dataset among those that share the cache: what it may evict, and when it backs off.

    A dataset never evicts its own files for more of the same kind: an epoch reads everything once,
    so it would only ever evict what it is about to need.
    """

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self.entries = frozenset(folder.name for folder in folders)
        self.full_until = 0.0  # Until this time, its mirrors reserve no space: the quota is full.
        self.broken_until = 0.0  # Until this time, its mirrors write nothing: a write failed.
        self._backoff_until = 0.0

    def was_evicted(self) -> None:
        """Spare files in use for a while, or two jobs would take turns to evict each other."""
        self._backoff_until = time.time() + _IN_USE_SECONDS

    def may_evict(self, file: "_File", kind: Kind, now: float) -> bool:
        idle, is_own = now - file.used_at, file.path.parent.name in self.entries
        if file.kind is None:
            # A job that restarts under another host name needs the room of what it left behind.
            return idle > (_IN_USE_SECONDS if is_own else _ABANDONED_SECONDS)
        if is_own:
            return file.kind < kind
        # An index is small, and rebuilding it takes a pass over the data.
        if file.kind is Kind.INDEX:
            return idle > _DAY
        return now > self._backoff_until or idle > _IN_USE_SECONDS


class _File(NamedTuple):
    used_at: float
    path: Path
    kind: Kind | None
    """None for a partial file, which is still being written."""
    size: int
    unwritten: int


def max_bytes() -> int | None:
    """Return the quota that TORCHREC_IO_CACHE_BYTES sets, if any."""
    text = os.environ.get("TORCHREC_IO_CACHE_BYTES", "").strip()
    if not text:
        return None
    with suppress(ValueError, OverflowError):
        if 0 <= (size := int(float(text))) < 2**62:
            return size
    raise ValueError(
        f"TORCHREC_IO_CACHE_BYTES must be a number of bytes, such as 200e9, not {text!r}."
    )


def reserve(
    file: BinaryIO, folder: Path, size: int, kind: Kind, tenant: Tenant, least: int = 0
) -> int:
    """Extend a file in the entry `folder` to `size`, evicting as needed. Returns its new size.

    If space is short, the file is extended as far as possible, provided that `least` is given and
    can be reached. Otherwise it is left as it was.
    """
    root, limit = folder.parent, max_bytes()
    with locks.holding(root / _LOCK_NAME, timeout=10):
        before = os.fstat(file.fileno()).st_size
        if before >= size:
            return before
        wanted = _rounded(size) - _rounded(before)
        if before == 0:  # Its folder may be new too.
            wanted += _UNIT
        tolerance = (size - max(least or size, before + 1)) // _UNIT * _UNIT
        available, counted_at = _read_ledger(root, limit)
        # If indexes alone exceed the quota, a scan for each of thousands more would not help.
        is_futile = kind is Kind.INDEX and available < 0
        if counted_at is None or (available < wanted and not is_futile):
            available = _evict(root, limit, wanted, tolerance, kind, tenant)
            counted_at = time.time()
        # Without a quota, mirrors leave a tenth of the disk free. Inflated copies may use that
        # margin, since a run cannot do without them.
        margin = _disk(root)[0] // 10 if limit is None and kind is Kind.INFLATED else 0
        short = 0 if kind is Kind.INDEX else _rounded(max(0, wanted - available - margin))
        is_granted = short <= tolerance
        granted = wanted - short if is_granted else 0
        _write_ledger(root, available - granted, limit, counted_at)
        return file.truncate(size - short) if is_granted else before


def room_for_copies(root: Path, entries: set[str], tenant: Tenant) -> int:
    """Return how much of the disk the inflated copies that these entries lack could have."""
    # Measured on both sides of the scan, since other ranks write and delete meanwhile.
    free, room, now = _disk(root)[1], 0, time.time()
    for file in _scan(root)[0]:
        # Whatever such an entry holds of a copy either becomes the new copy or makes way for it.
        is_replaced = file.path.parent.name in entries and file.kind in (None, Kind.INFLATED)
        if is_replaced or tenant.may_evict(file, Kind.INFLATED, now):
            room += file.size - file.unwritten
    return room + max(free, _disk(root)[1])


def _evict(
    root: Path, limit: int | None, wanted: int, tolerance: int, kind: Kind, tenant: Tenant
) -> int:
    """Evict least recently used files until `wanted` bytes fit. Returns the bytes available.

    Nothing is evicted if more than `tolerance` bytes would still be lacking.
    """
    (files, folders), (total, free), now = _scan(root), _disk(root), time.time()
    available = free - sum(file.unwritten for file in files)
    if limit is None:
        available -= total // 10
    else:
        available = min(available, limit - _UNIT * (folders + 2) - sum(file.size for file in files))
    files = [file for file in files if tenant.may_evict(file, kind, now)]
    lacking = wanted - available
    victims = _oldest(files, lacking, tolerance)
    if limit is None and kind > Kind.BYTES:
        # On a disk that is nearly full anyway, copies that are in use should not evict each other.
        idle = [f for f in files if f.kind is not Kind.INFLATED or now - f.used_at > _DAY]
        victims = _oldest(idle, lacking) or _oldest(files, lacking - total // 10)
    for file in victims:
        with suppress(OSError):
            file.path.unlink(missing_ok=True)
            available += file.size
    return available


def _oldest(files: list[_File], size: int, tolerance: int = 0) -> list[_File]:
    """Return the least recently used files that free `size` bytes, or none if all fall short."""
    chosen = []
    for file in sorted(files, key=lambda file: file.used_at):
        if size > 0:
            chosen.append(file)
            size -= file.size
    return chosen if size <= tolerance else []


def _scan(root: Path) -> tuple[list[_File], int]:
    """Return the cache's nonempty files, and its number of entries. Removes long-empty entries."""
    files, folders, now = [], 0, time.time()
    for folder in _listing(root):
        with suppress(OSError):
            if not _ENTRY.fullmatch(folder.name) or not folder.is_dir(follow_symlinks=False):
                continue
            used_at, inside = folder.stat().st_mtime, _listing(folder.path)
            held = [file for each in inside if (file := _describe(each, used_at))]
            if held or now - used_at <= _DAY:
                files += held
                folders += 1
            elif all(e.name.startswith(_MAY_BE_EMPTY) and not e.stat().st_size for e in inside):
                for each in inside:
                    os.unlink(each)
                os.rmdir(folder)
    return files, folders


def _describe(entry: os.DirEntry[str], used_at: float) -> _File | None:
    """Return a file in an entry that was last used then. None if it is empty, gone or not ours."""
    kind = next((kind for kind, name in _NAMES.items() if name.fullmatch(entry.name)), None)
    if kind is None and not _PARTIAL.fullmatch(entry.name):
        return None
    with suppress(OSError):
        found = entry.stat(follow_symlinks=False)
        if size := _rounded(found.st_size):
            unwritten = max(0, size - 512 * getattr(found, "st_blocks", size))
            at = found.st_mtime if kind is None else used_at
            return _File(at, Path(entry.path), kind, size, unwritten)
    return None


def _listing(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _read_ledger(root: Path, limit: int | None) -> tuple[int, float | None]:
    """Return the bytes available and the time of the last scan, which is None if it is stale.

    The ledger spares each writer a scan of its own, which stats every file in the cache.
    """
    with suppress(OSError, struct.error):
        available, ledger_limit, counted_at = _LEDGER.unpack((root / _LEDGER_NAME).read_bytes())
        is_recent = 0 <= time.time() - counted_at < _LEDGER_SECONDS
        if is_recent and ledger_limit == (-1 if limit is None else limit):
            return available, counted_at
    return 0, None


def _write_ledger(root: Path, available: int, limit: int | None, counted_at: float) -> None:
    # Not truncated first, which some file systems answer by flushing the file.
    flags = os.O_RDWR | os.O_CREAT
    with suppress(OSError), open(os.open(root / _LEDGER_NAME, flags, 0o666), "wb") as file:
        file.write(_LEDGER.pack(available, -1 if limit is None else limit, counted_at))


def _disk(root: Path) -> tuple[int, int]:
    """Return the disk's size and its free space, both without the superuser's reserve, as `df`."""
    usage = shutil.disk_usage(root)
    return usage.used + usage.free, usage.free


def _rounded(size: int) -> int:
    return -(-size // _UNIT) * _UNIT
