"""Inflated copies of compressed shards in the cache, which random access needs."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...codec.interface import Array
from ...errors import CorruptRecordError
from .. import cache, compression
from ..files import LocalFile, LocalPath, Source
from ..progress import Report
from . import quota
from .mirror import array_sink
from .retry import with_retries


class _OverQuota(Exception):
    """Abandons a partial copy for which the quota has no space."""


def find(shard: Source, size: int) -> LocalFile | None:
    """Return the cached copy of this version of the shard, if one exists with `size` bytes."""
    for folder in cache.entries(shard.identity):
        with suppress(OSError):  # This user may not be allowed to enter the cache.
            copy = LocalPath(str(folder / _name(shard))).open()
            if copy and copy.size == size:
                return copy
    return None


def check_disk_space(shards: list[Source], size: int, tenant: quota.Tenant) -> None:
    """Raise if the disk cannot hold these shards' `size` bytes, or the quota if that is less."""
    folder = cache.writable_entry(shards[0].identity)
    entries = {cache.digest(shard.identity) for shard in shards}
    limit = quota.max_bytes()
    needed = size if limit is None else min(size, limit)
    with suppress(FileNotFoundError):
        free = shutil.disk_usage(folder).free
        if free < needed and quota.room_for_copies(folder.parent, entries, tenant) < needed:
            raise _disk_full(folder, f"They take {size:,} bytes, and {free:,} are free")


def create(shard: Source, size: int, report: Report, tenant: quota.Tenant) -> LocalFile | None:
    """Inflate a shard into the cache. Returns the copy, or None if it would exceed the quota."""
    with suppress(_OverQuota):
        return with_retries(lambda: _create(shard, size, report, tenant))
    return None


def _create(shard: Source, size: int, report: Report, tenant: quota.Tenant) -> LocalFile:
    with cache.locked_entry(shard.identity, shard.name) as folder:
        path = folder / _name(shard)
        if copy := find(shard, size):
            return copy
        for outdated in folder.glob("inflated-*"):
            outdated.unlink(missing_ok=True)
        try:
            with cache.replacing(path) as file:
                if quota.reserve(file, folder, size, quota.Kind.INFLATED, tenant) < size:
                    raise _OverQuota
                for piece in _pieces(shard):
                    if file.tell() + len(piece) > size:
                        raise _wrong_size(shard, size)
                    file.write(piece)
                    report(len(piece) * shard.size // max(size, 1))
                if file.tell() < size:
                    raise _wrong_size(shard, size)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _disk_full(folder, f"{shard.name} failed: {error.strerror}") from None
            raise
        return LocalFile(LocalPath(str(path)), size, path.stat().st_mtime_ns)


def read_without_copy(shard: Source, ranges: Sequence[tuple[Array, int]]) -> None:
    """Fill each `(array, offset)` by inflating the shard once. Ranges are sorted and disjoint."""
    ranges = [(out, offset) for out, offset in ranges if len(out)]
    pieces, piece, piece_start = _pieces(shard), b"", 0
    for out, offset in ranges:
        receive = array_sink(out, offset - piece_start)
        receive(piece)
        while piece_start + len(piece) < offset + len(out):
            piece_start += len(piece)
            if not (piece := next(pieces, b"")):
                raise _wrong_size(shard, ranges[-1][1] + len(ranges[-1][0]))
            receive(piece)


def _pieces(shard: Source) -> Iterator[bytes]:
    try:
        yield from compression.inflate(shard, compression.detect(shard.head) or "")
    except compression.InflateError as error:
        raise CorruptRecordError(f"{shard.name}: {error}. Restore the file.") from None


def _name(shard: Source) -> str:
    return f"inflated-{shard.version:x}-{shard.fingerprint:08x}"


def _wrong_size(shard: Source, size: int) -> CorruptRecordError:
    return CorruptRecordError(
        f"{shard.name} does not inflate to the {size:,} bytes in its index. Run build_index again."
    )


def _disk_full(folder: Path, detail: str) -> OSError:
    return OSError(
        errno.ENOSPC,
        f"There is no room in {folder.parent} for inflated copies of the compressed shards. "
        f"{detail}. Use TFRecordStream, which needs no copy, or set TORCHREC_IO_CACHE to a larger "
        "disk.",
    )
