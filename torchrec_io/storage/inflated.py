"""Inflated copies of compressed shards, which random access needs."""

import errno
import os
import shutil
from pathlib import Path

from ..errors import CorruptRecordError
from . import cache, compression
from .files import LocalFile, LocalPath, Source
from .progress import Report


def find(shard: Source, size: int) -> LocalFile | None:
    """Return the copy in the cache, if it is of this version of the shard and is whole."""
    for folder in cache.entries(shard.identity):
        copy = LocalPath(str(folder / _name(shard))).open()
        if copy and copy.size == size:
            return copy
    return None


def check_room(shard: Source, size: int) -> None:
    folder = cache.writable_entry(shard.identity)
    if (free := shutil.disk_usage(folder).free) < size:
        raise _no_room(folder, f"They take {size:,} bytes, and {free:,} are free")


def create(shard: Source, size: int, report: Report) -> LocalFile:
    folder = cache.writable_entry(shard.identity)
    with cache.locked(folder):
        if copy := find(shard, size):
            return copy
        for outdated in folder.glob("inflated-*"):
            outdated.unlink(missing_ok=True)
        try:
            with cache.replacing(folder / _name(shard)) as file:
                for piece in compression.inflate(shard, compression.detect(shard.head) or ""):
                    file.write(piece)
                    report(len(piece) * shard.size // max(size, 1))
                file.flush()
                os.fsync(file.fileno())
        except compression.InflateError as error:
            raise CorruptRecordError(f"{shard.name}: {error}. Restore the file.") from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _no_room(folder, f"{shard.name} failed: {error.strerror}") from None
            raise
        if copy := find(shard, size):
            return copy
    raise CorruptRecordError(
        f"{shard.name} does not inflate to the {size:,} bytes in its index. Run build_index again."
    )


def _name(shard: Source) -> str:
    return f"inflated-{shard.version:x}-{shard.fingerprint:08x}"


def _no_room(folder: Path, detail: str) -> OSError:
    return OSError(
        errno.ENOSPC,
        f"There is no room in {folder.parent} for inflated copies of the compressed shards. "
        f"{detail}. Use TFRecordStream, which needs no copy, or set TORCHREC_IO_CACHE to a larger "
        "disk.",
    )
