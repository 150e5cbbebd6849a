"""Building indexes, by scanning shards for the offsets of their records."""

from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np

from ...codec.interface import Array
from ...errors import CorruptRecordError
from ...storage import cache, compression
from ...storage.discovery.patterns import Files, resolve
from ...storage.files import Location, Source, StorageOptions, StrPath
from ...storage.locate import locate
from ...storage.progress import Report, with_progress
from ..scanner import MAX_RECORD_BYTES, Scanner
from . import format as index_format
from .format import Index, by_name, first_crc, in_folder, is_current, open_cached, open_index
from .steps import build as step_index
from .steps.format import StepIndex
from .text import TEXT_SUFFIX, to_text


def build_index(
    files: Files,
    *,
    directory: StrPath | None = None,
    format: Literal["native", "dali"] = "native",
    steps: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Index files ahead of time, so that datasets open at once, wherever the data is copied.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        directory: Where the indexes go; pass it to a dataset as `index=`. By default they go into
            a `.torchrec_io` folder beside each file, where datasets look by themselves.
        format: "dali" writes text indexes, for DALI and the `tfrecord` package.
        steps: Also builds the step index that `Steps` needs, which reads and checks all the data.
        max_record_bytes: A larger record is an error.
        storage_options: Passed to fsspec.

    Returns:
        The path of each file's index or, with `steps`, of its step index.

    Example:
        >>> tio.build_index("train.tfrecord")
        ['.torchrec_io/train.tfrecord.index']
    """
    if format not in ("native", "dali"):
        raise ValueError(f'format must be "native" or "dali", not {format!r}.')
    if steps and format == "dali":
        raise ValueError("A step index has no DALI format. Build the two one after the other.")
    shards = resolve(files, storage_options)
    folder = None if directory is None else locate(directory, storage_options)

    def target(shard: Source, kind: type[Index] = Index) -> Location:
        if format == "dali":
            return by_name(shard, TEXT_SUFFIX, folder)
        return in_folder(folder, shard, kind) if folder else by_name(shard, kind.suffix)

    def build(number: int, report: Report, kind: type[Index] = Index) -> str:
        shard, location = shards[number], target(shards[number], kind)
        with cache.locked_entry(shard.identity):
            if format == "dali":
                if cached := _from_cache(shard, kind):
                    offsets = np.frombuffer(cached, "<i8", offset=index_format.BODY)
                else:
                    offsets = scan(shard, max_record_bytes, False, report)[0]
                content = to_text(offsets)
            elif (old := open_index(location, kind)) and is_current(old, shard) and old.is_intact():
                return location.name
            elif cached := _from_cache(shard, kind):
                content = cached
            elif kind is StepIndex:
                content = step_index.build(shard, max_record_bytes, False, report)
            else:
                content = encode(shard, *scan(shard, max_record_bytes, False, report))
            try:
                location.write(content)
            except OSError as error:
                raise type(error)(
                    f"Cannot write {location.name}: {error.strerror or error}. Choose another "
                    "folder with directory=, or let a dataset keep its index in the cache."
                ) from None
        return location.name

    if format == "dali":
        owners: dict[str, Source] = {}
        for shard in shards:
            if compression.detect(shard.head):
                raise ValueError(f"{shard.name} is compressed, so DALI's index cannot describe it.")
            if (other := owners.setdefault(target(shard).name, shard)).name != shard.name:
                raise ValueError(f"{other.name} and {shard.name} would share {target(shard).name}.")
    paths = with_progress("Indexing", shards, build)
    if steps:
        return with_progress("Indexing steps", shards, partial(build, kind=StepIndex))
    return paths


def _from_cache(shard: Source, kind: type[Index]) -> bytes | None:
    """Return the content of a current index in the cache, unless its scan skipped damage."""
    for folder in cache.entries(shard.identity):
        index = open_cached(folder / kind.suffix, kind)
        if index and is_current(index, shard) and not index.header.damaged:
            with suppress(OSError, CorruptRecordError):
                if index.is_intact(content := index.file.read()):
                    return content
    return None


def scan(shard: Source, limit: int, allow_damage: bool, report: Report) -> tuple[Array, int]:
    """Return a shard's offsets, and how many of its records are damaged stretches."""
    scanner = Scanner(shard, limit)
    offsets, damaged = [np.zeros(1, np.int64)], 0
    for found in scanner.walk(scanner.skip, allow_damage):
        report(scanner.offset - int(offsets[-1][-1]))
        damaged += isinstance(found, CorruptRecordError)
        offsets.append(found if isinstance(found, np.ndarray) else np.array([scanner.offset]))
    return np.concatenate(offsets), damaged


def encode(shard: Source, offsets: Array, damaged: int) -> bytes:
    """Return the content of a shard's index file, given the results of `scan`."""
    return index_format.encode(shard, offsets, first_crc(shard, offsets[1:2]), damaged)
