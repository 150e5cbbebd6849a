"""`build_index`, which writes indexes where datasets will find them."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

import numpy as np

from ...storage import cache, compression
from ...storage.discovery.patterns import Files, Selection, locate
from ...storage.files import Location, Source, StorageOptions, StrPath
from ...storage.progress import Report, with_progress
from ..scanner import MAX_RECORD_BYTES
from .find import Indexer
from .format import BODY, TEXT_SUFFIX, Index, by_name, in_folder, open_index, to_text
from .lengths import LengthIndex, warn_if_absent
from .steps.format import StepIndex


def build_index(
    files: Files,
    *,
    directory: StrPath | None = None,
    format: Literal["native", "dali"] = "native",
    steps: bool = False,
    lengths: Iterable[str] = (),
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
        lengths: Also counts the features of these names in the files, for `dataset.lengths` and
            `Packed`. That too reads and checks all the data.
        max_record_bytes: A larger record is an error. The default is 2 GiB.
        storage_options: Passed to fsspec.

    Returns:
        The path of each file's index or, with `steps`, of its step index.

    Examples:
        >>> tio.build_index("train.tfrecord")
        ['.torchrec_io/train.tfrecord.index']
    """
    shards = Selection.of(files, storage_options).shards
    folder = None if directory is None else locate(directory, storage_options)
    names = [lengths] if isinstance(lengths, str) else list(lengths)
    if format not in ("native", "dali"):
        raise ValueError(f'format must be "native" or "dali", not {format!r}.')
    if (steps or names) and format == "dali":
        what = "A step index" if steps else "A length index"
        raise ValueError(f"{what} has no DALI format. Build the two one after the other.")

    def target(shard: Source, kind: type[Index] = Index) -> Location:
        if format == "dali":
            return by_name(shard, TEXT_SUFFIX, folder)
        return in_folder(folder, shard, kind) if folder else by_name(shard, kind.suffix)

    def build(indexer: Indexer, number: int, report: Report) -> str:
        shard, location = shards[number], target(shards[number], indexer.kind)
        with cache.locked_entry(shard.identity, shard.name):
            old = open_index(location, indexer.kind) if format == "native" else None
            if old and old.is_current(shard) and old.is_intact():
                return location.name
            content = indexer.content(shard, report)
            if format == "dali":
                content = to_text(np.frombuffer(content, "<i8", offset=BODY))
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
    indexer = Indexer(shards, max_record_bytes)
    paths = with_progress("Indexing", shards, partial(build, indexer))
    for name in names:
        kind = LengthIndex.of(name)
        with_progress("Counting", shards, partial(build, indexer.for_kind(kind, False)))
        built = (open_index(target(shard, kind), kind) for shard in shards)
        warn_if_absent(name, (index for index in built if isinstance(index, LengthIndex)))
    if steps:
        indexer = indexer.for_kind(StepIndex, False)
        return with_progress("Indexing steps", shards, partial(build, indexer))
    return paths
