"""The iterable dataset."""

import copy
import operator
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

from ..codec.interface import Check
from ..features import tfds
from ..plan import order, sharding
from ..plan.sharding import Balance, Share
from ..plan.windows import START, Plan, Windows
from ..records.batch import Records
from ..records.cursor import Piece, Shards
from ..records.index.find import Indexer, IndexOption
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.files import StorageOptions, StrPath
from ..storage.patterns import Files, Selection
from .batch import batcher as batching
from .batch.maker import FeaturesOption, SampleMaker
from .batch.rows import Transform, with_specs
from .epochs import Pass
from .iterable import Steps, Stream
from .ranks import Ranks
from .transfer import handoff

_INTERLEAVE = 32
# Single samples are decoded this many at a time.
_BLOCK_RECORDS, _BLOCK_BYTES = 1024, 1 << 21


class TFRecordStream(Stream):
    """Reads files from front to back, giving each record to exactly one worker of one rank.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        features: A dict of specs; None for every feature as stored; `bytes` for the payloads.
        transform: Maps one sample.
        batch_size: Yields whole batches, for `DataLoader(stream, batch_size=None)`.
        drop_last: Leaves out a last batch that is short.
        shuffle: Shuffles the shards, reads several at a time, and shuffles a buffer of records.
        buffer_size: How many records each worker shuffles together.
        buffer_bytes: The most memory that each worker spends on that.
        interleave: How many shards each worker reads at a time: by default 32 if shuffling, or 1.
        seed: With the epoch, decides the order. It must be the same on all ranks.
        rank: By default torch.distributed's, or torchrun's.
        world_size: Likewise. 1 turns sharding off, for a framework that shards by itself.
        balance: For all ranks to take as many steps, "pad" repeats the fewest records and "drop"
            drops the fewest. "none" gives each exactly once, for evaluation.
        on_error: "skip" warns of a damaged record, and goes on.
        index: A folder that `build_index` wrote, or a DALI text index for each file.
        verify: False skips the payloads' checksums. Headers are always checked.
        max_record_bytes: A larger record is an error.
        storage_options: Passed to fsspec.

    Attributes:
        class_names: From `from_tfds`, the names for each ClassLabel, by its path.

    Example:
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
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        sharding.check_options(
            balance,
            batch_size=batch_size,
            buffer_size=buffer_size,
            buffer_bytes=buffer_bytes,
            interleave=interleave,
        )
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs batch_size. Give both here, or both to the loader.")
        self.transform = transform
        self.batch_size, self._drop_last = batch_size and int(batch_size), drop_last
        self.class_names: dict[str, list[str]] = {}
        self._shuffle, self._seed = bool(shuffle), operator.index(seed)
        self._buffer = int(buffer_size), int(buffer_bytes)
        self._interleave = int(interleave or (_INTERLEAVE if shuffle else 1))
        self._ranks, self._balance = Ranks(rank, world_size), balance
        self._skip, self._verify, self._limit = on_error == "skip", verify, max_record_bytes
        self._selection = Selection.of(files, storage_options)
        shards = self._selection.shards
        self._maker = SampleMaker(features, shards)
        self._indexer = Indexer(
            shards, index, self._limit, storage_options, allow_damage=self._skip
        )
        self._indexes = None if index is None else self._indexer.find(cached=False)
        self._collates = True
        self._counts(1)

    @classmethod
    def from_tfds(
        cls, directory: StrPath, split: str, *, select: Sequence[str] | None = None, **options: Any
    ) -> Self:
        """Stream a TFDS or RLDS folder. The arguments are those of `TFRecordDataset.from_tfds`.

        Example:
            >>> len(tio.TFRecordStream.from_tfds("robot", "train[:50%]"))
            2
        """
        return tfds.open_as(cls, directory, split, select, options)

    @property
    def features(self) -> Any:
        """The specs in use."""
        return self._maker.features

    def __len__(self) -> int:
        """The number of samples or batches that this rank gets. Never starts a scan."""
        counts = self._known_counts()
        if counts is None:
            raise TypeError(
                "This stream's length is not known without reading it. Run build_index on its "
                "files first."
            )
        return self._share().steps(sum(b - a for _, a, b in self._selection.bounded(counts)))

    def _share(self) -> Share:
        return Share(*self._ranks.resolve(), self.batch_size or 1, self._balance, self._drop_last)

    def _known_counts(self) -> list[int] | None:
        if self._selection.counts is not None:
            return self._selection.counts
        # Counts change how one rank's workers split batches, which the cache must never decide.
        cached = self.batch_size is None or self._share().world_size > 1
        self._indexes = self._indexes or self._indexer.find(cached=cached)
        return [index.header.records for index in self._indexes] if self._indexes else None

    def _counts(self, workers: int) -> list[int] | None:
        """Return the shards' counts if records are to be split by them, and None to split files."""
        if self._share().world_size == 1:
            return self._known_counts() if self.batch_size and workers > 1 else None
        if self._selection.counts is None:
            self._indexes = self._indexes or self._indexer.ensure()
        return self._known_counts()

    def _grouped(self, batch_size: int, drop_last: bool) -> Self:
        """Return a stream that yields each batch's samples, for a Loader to collate."""
        clone = copy.copy(self)
        clone._collates = False
        clone.batch_size, clone._drop_last, clone._indexes = batch_size, drop_last, None
        clone._counts(1)
        return clone

    def _layout(self, workers: int) -> dict[str, Any]:
        shards, spans, _ = self._selection
        files = [(shard.location.basename, shard.size) for shard in shards]
        return {
            "data": f"{order.key(files, list(map(tuple, spans))):016x}",
            **self._share()._asdict(),
            "batch_size": self.batch_size,
            "workers": workers,
            "indexed": self._counts(workers) is not None,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "buffer_size": self._buffer[0],
            "buffer_bytes": self._buffer[1],
            "interleave": self._interleave,
            "on_error": "skip" if self._skip else "raise",
        }

    def _pieces(self, this: Pass) -> list[Piece]:
        counts = self._counts(this.workers)
        spans: list[Any] = self._selection.bounded(counts) if counts else self._selection.spans
        key = order.key("shards", self._seed, this.epoch) if self._shuffle else 0
        if self._shuffle:
            spans = [spans[i] for i in order.shuffled(len(spans), key)]
        if counts is None:
            return sharding.by_files(spans, this.worker, this.workers)
        return sharding.by_records(spans, self._share(), this.worker, this.workers, key)

    def _plan(self, this: Pass) -> Plan:
        pieces, share, quota = self._pieces(this), self._share(), None
        if self._skip and share.world_size > 1 and share.balance != "none":
            quota = sum((piece.stop or 0) - piece.start for piece in pieces)
        interleave = max(1, min(self._interleave, len(pieces)))
        if not self._shuffle:
            records = -(-(self.batch_size or _BLOCK_RECORDS) // interleave) * interleave
            size = sys.maxsize if self.batch_size else _BLOCK_BYTES * interleave
            return Plan(pieces, interleave, records, size, None, quota)
        key = order.key("records", self._seed, *this, share.rank)
        pieces = [pieces[i] for i in order.shuffled(len(pieces), key)]
        # At its peak, memory holds the window being drained, the next one, and that one's parts.
        return Plan(pieces, interleave, self._buffer[0], -(-self._buffer[1] // 3), key, quota)

    def _steps(self, this: Pass, position: Any) -> Steps:
        plan, selection = self._plan(this), self._selection
        names = [shard.name for shard in selection.shards]
        shards = Shards(selection, names, self._indexes, self._limit, self._skip, self._verify)
        windows = Windows(shards, plan, position or START)
        if self.batch_size:
            for records, after in windows.batches(self.batch_size, self._drop_last):
                yield partial(self._batch, records), after
            return
        while taken := windows.take(_BLOCK_RECORDS, _BLOCK_BYTES):
            window, first, stop = taken
            samples = self._maker.samples(self._checked(window.records[first:stop]), None)
            for handed_out, sample in enumerate(samples, first + 1):
                yield partial(self._sample, sample), window.position(handed_out)

    def _checked(self, records: Records) -> Records:
        if self._verify and not self._skip:  # A skipping cursor has checked them already.
            records.pending = Check.PAYLOADS
        return records

    def _batch(self, records: Records) -> Any:
        samples = self._maker.samples(self._checked(records), self.transform, handoff.allocator())
        return handoff.for_main_process(batching.collate(samples)) if self._collates else samples

    def _sample(self, row: Any) -> Any:
        if self.transform is None:
            return row
        if isinstance(row, bytes):
            return self.transform(row)
        return with_specs(self.transform(dict(row)), row.fields)
