"""The names and locations of index files, and opening one that may not exist."""

import os
from pathlib import Path

from ...errors import CorruptRecordError
from ...storage import cache
from ...storage.files import LocalPath, Location, Source
from .format import Index

FOLDER = ".torchrec_io"


def _stem(shard: Source) -> str:
    """Return the stem of an index's name: the shard's name, shortened if it is near the limit."""
    name = shard.location.basename
    return name if len(os.fsencode(name)) < 200 else f"{name[:40]}-{digest(name)}"


def digest(text: str) -> str:
    return cache.digest(text)[:16]


def by_name(shard: Source, suffix: str, folder: Location | None = None) -> Location:
    """Return the location of an index named after its shard, by default in `FOLDER` beside it."""
    return (folder or shard.location.parent / FOLDER) / f"{_stem(shard)}.{suffix}"


def in_folder(folder: Location, shard: Source, kind: type[Index] = Index) -> Location:
    """Return an index's location in a shared folder. The fingerprint separates equal names."""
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
