"""The iterable dataset."""

import operator
from dataclasses import replace
from typing import Literal

from ..errors import positive
from ..plan import sharding
from ..plan.sharding import Balance, StreamOptions
from ..records.index.find import Indexer, IndexOption
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.discovery.patterns import Files, Selection
from ..storage.files import StorageOptions
from .base import FeaturesOption, TFRecords
from .batch.samples import Transform
from .iterable import Stream
from .loading.job import Batching, Feed
from .loading.stream_feed import StreamFeed
from .ranks import Ranks

_INTERLEAVE = 32


class TFRecordStream(TFRecords, Stream):
    """Reads files from front to back, giving each record to exactly one worker of one rank.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        features: A dict of specs; None for every feature as stored; `bytes` for the payloads.
            One spec of a bytes value, such as `Image`, reads records that are that bare value.
        transform: Maps one sample.
        filter: Keeps the samples for which it is true, before `transform`. The stream then has no
            length, and on several ranks needs `balance="none"` or an endless `Mixture`.
        batch_size: Yields whole batches, for `DataLoader(stream, batch_size=None)`.
        drop_last: Leaves out a last batch that is short.
        shuffle: Shuffles the shards, reads several at a time, and shuffles a buffer of records.
        buffer_size: How many records each worker shuffles together.
        buffer_bytes: The most memory that each worker spends on that.
        interleave: How many shards each worker reads at a time: by default 32 if shuffling, or 1.
        seed: With the epoch, decides the order. It must be the same on all ranks.
        rank: By default a trainer's data-parallel rank, torch.distributed's, or torchrun's.
        world_size: Likewise. 1 turns sharding off, for a framework that shards by itself.
        balance: For all ranks to take as many steps, "pad" repeats the fewest records and "drop"
            drops the fewest. "none" gives each exactly once, for evaluation.
        on_error: "skip" warns of a damaged record or a value that cannot be decoded, and goes on.
        index: A folder that `build_index` wrote, or a DALI text index for each file.
        verify: False skips the payloads' checksums. Headers are always checked.
        max_record_bytes: A larger record is an error. The default is 2 GiB.
        cache: Keeps the remote bytes that are read on local disk, for all workers and ranks.
        storage_options: Passed to fsspec.

    Attributes:
        class_names: From `from_tfds`, the names for each ClassLabel, by its path.

    Examples:
        >>> features = {"label": tio.Fixed(torch.int64)}
        >>> stream = tio.TFRecordStream("train.tfrecord", features, batch_size=4)
        >>> [batch["label"].tolist() for batch in DataLoader(stream, batch_size=None)]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

    def __init__(
        self,
        files: Files,
        features: FeaturesOption = None,
        *,
        transform: Transform | None = None,
        filter: Transform | None = None,
        batch_size: int | None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        buffer_size: int = 10_000,
        buffer_bytes: int = 2**30,
        interleave: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        balance: Balance = "pad",
        on_error: Literal["raise", "skip"] = "raise",
        index: IndexOption = None,
        verify: bool = True,
        max_record_bytes: int = MAX_RECORD_BYTES,
        cache: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        Stream.__init__(self)
        sharding.check_balance(balance)
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs batch_size. Give both here, or both to the loader.")
        self.batch_size = positive("batch_size", batch_size)
        self._batching = Batching(self.batch_size, drop_last, Ranks(rank, world_size), balance)
        options = StreamOptions(
            shuffle=bool(shuffle),
            seed=operator.index(seed),
            buffer_size=positive("buffer_size", buffer_size, required=True),
            buffer_bytes=positive("buffer_bytes", buffer_bytes, required=True),
            interleave=positive("interleave", interleave) or (_INTERLEAVE if shuffle else 1),
            on_error=on_error,
        )
        selection = Selection.of(files, storage_options)
        TFRecords.__init__(self, selection, features, transform, cache)
        indexer = Indexer(selection.shards, max_record_bytes, options.skips, index, storage_options)
        self._template = StreamFeed(self._batching, options, indexer, verify, filter, self)
        if index is not None:
            self._template.indexes[False] = indexer.find(cached=False)
        self._template.counts(1)  # Several ranks count the records now, and not in each worker.

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.files):,} files from {self.files[0]} on>"

    def _feed(self, batch_size: int | None = None, drop_last: bool = False) -> Feed:
        feed = replace(self._template, stream=self)
        if batch_size is not None:
            feed.batching = feed.batching._replace(size=batch_size, drop_last=drop_last)
            feed.counts(1)
        return feed
