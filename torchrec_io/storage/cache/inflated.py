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
from ..progress import Report, with_progress
from . import CacheGone, quota, with_retries
from .mirror import array_sink


class _OverQuota(Exception):
    """Abandons a partial copy for which the quota has no space."""


class Copy(LocalFile):
    """A shard's inflated copy, which is made again if it cannot be read."""

    def error_for(self, status: int) -> Exception:
        return CacheGone(f"The inflated copy {self.name} is unreadable.")


def ensure(
    shards: list[Source], sizes: dict[int, int], is_required: bool
) -> dict[int, Copy | None]:
    """Find or make the copies that `sizes` lists, by shard. None stands for one that has no room.

    If they are required, only the quota may deny them room: a full disk is an error.
    """
    copies = {number: _find(shards[number], size) for number, size in sizes.items()}
    if not (missing := [number for number, copy in copies.items() if copy is None]):
        return copies
    uncopied = [shards[number] for number in missing]
    tenant = quota.Tenant(next(cache.entries(shard.identity)) for shard in shards)
    if is_required:
        _check_disk_space(uncopied, sum(sizes[number] for number in missing), tenant)
    else:
        tenant.was_evicted()

    def create(i: int, report: Report) -> Copy | None:
        with suppress(_OverQuota) if is_required else suppress(_OverQuota, OSError):
            return with_retries(lambda: _create(uncopied[i], sizes[missing[i]], report, tenant))
        return None

    return copies | dict(zip(missing, with_progress("Inflating", uncopied, create), strict=True))


def _find(shard: Source, size: int) -> Copy | None:
    """Return the cached copy of this version of the shard, if one exists with `size` bytes."""
    for folder in cache.entries(shard.identity):
        with suppress(OSError):  # This user may not be allowed to enter the cache.
            file = LocalPath(str(folder / _name(shard))).open()
            if file and file.size == size:
                return Copy(file.location, size, file.version)
    return None


def _check_disk_space(shards: list[Source], size: int, tenant: quota.Tenant) -> None:
    """Raise if the disk cannot hold these shards' `size` bytes, or the quota if that is less."""
    folder = cache.writable_entry(shards[0].identity)
    entries = {cache.digest(shard.identity) for shard in shards}
    limit = quota.max_bytes()
    needed = size if limit is None else min(size, limit)
    with suppress(FileNotFoundError):
        free = shutil.disk_usage(folder).free
        if free < needed and quota.room_for_copies(folder.parent, entries, tenant) < needed:
            raise _disk_full(folder, f"They take {size:,} bytes, and {free:,} are free")


def _create(shard: Source, size: int, report: Report, tenant: quota.Tenant) -> Copy:
    with cache.locked_entry(shard.identity, shard.name) as folder:
        path = folder / _name(shard)
        if copy := _find(shard, size):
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
        return Copy(LocalPath(str(path)), size, path.stat().st_mtime_ns)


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
        yield from compression.inflate(shard)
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
