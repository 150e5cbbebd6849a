"""Where a shard's index would be, and opening one that may not be there."""

import os
from pathlib import Path

from ...errors import CorruptRecordError
from ...storage import cache
from ...storage.files import LocalPath, Location, Source
from .format import Index

FOLDER = ".torchrec_io"


def _stem(shard: Source) -> str:
    """Return how an index's name begins: the shard's own, shortened if it is near the limit."""
    name = shard.location.basename
    return name if len(os.fsencode(name)) < 200 else f"{name[:40]}-{digest(name)}"


def digest(text: str) -> str:
    return cache.digest(text)[:16]


def by_name(shard: Source, suffix: str, folder: Location | None = None) -> Location:
    """Return the place of an index that is named after its shard, by default beside that."""
    return (folder or shard.location.parent / FOLDER) / f"{_stem(shard)}.{suffix}"


def in_folder(folder: Location, shard: Source, kind: type[Index] = Index) -> Location:
    """Return the place in a folder of indexes, which may serve several shards of one name."""
    return folder / f"{_stem(shard)}.{shard.fingerprint:08x}.{kind.suffix}"


def open_index(location: Location, kind: type[Index] = Index) -> Index | None:
    try:
        file = location.open()
        return kind.open(file) if file else None
    except OSError:  # A server may answer in any way for a file that it does not have.
        return None


def open_cached(path: Path, kind: type[Index]) -> Index | None:
    try:
        return open_index(LocalPath(str(path)), kind)
    except CorruptRecordError:  # Another process replaced it while it was read.
        return None
