"""The map-style dataset."""

import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from ..codec.interface import Array
from ..features import tfds
from ..features.fields import flatten
from ..records.batch import Records
from ..records.index.find import Indexer, IndexOption
from ..records.reader import Reader
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.files import StorageOptions, StrPath
from ..storage.patterns import Files, Selection
from .batch import batcher as batching
from .batch.maker import FeaturesOption, SampleMaker
from .batch.rows import Sample, Transform, with_specs
from .transfer import handoff


class TFRecordDataset(Dataset[Any]):
    """Random access to the records of TFRecord files.

    The first time files are opened they are indexed, and compressed ones inflated, into the cache.
    `dataset[i]` is a dict; `dataset[[i, j]]` and `dataset[i:j]` are batches.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        features: A dict of specs; None for every feature as stored; `bytes` for the payloads.
        transform: Maps one sample.
        index: A folder that `build_index` wrote, or a DALI text index for each file.
        verify: False skips the payloads' checksums. Headers are always checked.
        max_record_bytes: A larger record is an error.
        storage_options: Passed to fsspec.

    Attributes:
        class_names: From `from_tfds`, the names for each ClassLabel, by its path.

    Example:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed(torch.int64)})
        >>> len(dataset), dataset[2]
        (10, {'label': tensor(2)})
        >>> next(iter(DataLoader(dataset, batch_size=4)))
        {'label': tensor([0, 1, 2, 3])}
    """

    def __init__(
        self,
        files: Files,
        features: FeaturesOption = None,
        *,
        transform: Transform | None = None,
        index: IndexOption = None,
        verify: bool = True,
        max_record_bytes: int = MAX_RECORD_BYTES,
        storage_options: StorageOptions = None,
    ) -> None:
        selection = Selection.of(files, storage_options)
        self.transform = transform
        self.class_names: dict[str, list[str]] = {}
        self._maker = SampleMaker(features, selection.shards)
        indexer = Indexer(selection.shards, index, max_record_bytes, storage_options)
        self._reader = Reader(selection, indexer, max_record_bytes, verify)

    @classmethod
    def from_tfds(
        cls, directory: StrPath, split: str, *, select: Sequence[str] | None = None, **options: Any
    ) -> Self:
        """Open a TFDS or RLDS folder, without TensorFlow.

        Args:
            directory: The data set's folder, or that of one version; a path or a URL.
            split: As TFDS takes it: "train", "train[:90%]", "train+test".
            select: The features or groups to read, such as "steps/action". No others are decoded.
            **options: For the constructor. Specs in `features=` replace those of the same name.

        Example:
            >>> episodes = tio.TFRecordDataset.from_tfds("robot", "train", select=["steps/action"])
            >>> sorted(list(episode["steps"]["action"].shape) for episode in episodes)
            [[2, 2], [3, 2], [4, 2]]
        """
        return tfds.open_as(cls, directory, split, select, options)

    @property
    def features(self) -> Any:
        """The specs in use."""
        return self._maker.features

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} records in {len(self._reader.shards):,} files>"
        )

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if isinstance(index, Sequence) or np.ndim(index):
            return handoff.for_main_process(batching.collate(self._samples(index)))
        records = self._reader.locate(self._checked([operator.index(index)]))
        sample = self._maker.samples(records, self.transform or _unchanged)[0]
        return dict(sample) if type(sample) is Sample else sample

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """Read, check and parse many records at once. A DataLoader calls this for each batch."""
        if type(self).__getitem__ is TFRecordDataset.__getitem__:
            return self._samples(indices)
        # A subclass has its own idea of a sample, which a DataLoader would otherwise bypass.
        fields = [] if self.features is bytes else flatten(self.features)
        return [with_specs(self[index], fields) for index in indices]

    def _samples(self, indices: Any) -> Sequence[Any]:
        return self._read(self._reader.locate(self._checked(indices)))

    def _read(self, records: Records) -> Sequence[Any]:
        return self._maker.samples(records, self.transform, handoff.allocator())

    def _checked(self, indices: Any) -> Array:
        numbers, size = np.asarray(indices), len(self._reader)
        if not numbers.size:
            return np.empty(0, np.int64)
        if numbers.dtype.kind not in "iuO" or numbers.ndim != 1:
            raise TypeError(f"Indices must be a flat list of integers, not {indices!r:.60}.")
        low, high = int(numbers.min()), int(numbers.max())
        if low < -size or high >= size:
            bad = high if high >= size else low
            raise IndexError(f"Index {bad} is out of range for {size:,} records.")
        numbers = numbers.astype(np.int64, copy=False)
        return numbers % size if low < 0 else numbers

    def _identity(self) -> object:
        """What tells this data from other data, wherever it is copied."""
        reader = self._reader
        return [(shard.size, shard.fingerprint) for shard in reader.shards], reader.spans


def _unchanged(sample: Any) -> Any:
    return sample
