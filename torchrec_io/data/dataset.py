"""The map-style dataset."""

from typing import Any, Literal

import torch
from torch.utils.data import Subset

from ..codec.interface import Allocate, Array
from ..features.columns import Columns
from ..features.seeds import Seeds
from ..features.spec import derived
from ..records.index.find import Indexer, IndexOption
from ..records.reader import Reader
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.discovery.patterns import Files, Selection
from ..storage.files import StorageOptions
from . import whole
from .base import FeaturesOption, TFRecords
from .batch.samples import Transform
from .indexed import Indexed, in_range


class TFRecordDataset(TFRecords, Indexed):
    """Random access to the records of TFRecord files.

    The first time files are opened they are indexed, and compressed ones inflated, into the cache.
    `dataset[i]` is a dict; `dataset[[i, j]]` and `dataset[i:j]` are batches.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        features: A dict of specs; None for every feature as stored; `bytes` for the payloads.
            One spec of a bytes value, such as `Image`, reads records that are that bare value.
        transform: Maps one sample.
        on_error: "replace" warns of a damaged record or a value that cannot be decoded, and puts
            another sample in its place, the same one each time.
        index: A folder that `build_index` wrote, or a DALI text index for each file.
        verify: False skips the payloads' checksums. Headers are always checked.
        max_record_bytes: A larger record is an error. The default is 2 GiB.
        cache: Keeps the remote bytes that are read on local disk, for all workers and ranks.
        storage_options: Passed to fsspec.

    Attributes:
        class_names: From `from_tfds`, the names for each ClassLabel, by its path.

    Examples:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed(torch.int64)})
        >>> len(dataset), dataset[2]
        (10, {'label': tensor(2)})
        >>> next(iter(DataLoader(dataset, batch_size=4)))
        {'label': tensor([0, 1, 2, 3])}
    """

    _schema = derived(lambda self: self._decoder.schema)

    def __init__(
        self,
        files: Files,
        features: FeaturesOption = None,
        *,
        transform: Transform | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        index: IndexOption = None,
        verify: bool = True,
        max_record_bytes: int = MAX_RECORD_BYTES,
        cache: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        if on_error not in ("raise", "replace"):
            raise ValueError(
                f'on_error must be "raise" or "replace", not {on_error!r}. A dataset has a fixed '
                'length, so only TFRecordStream can "skip".'
            )
        self._replaces = on_error == "replace"
        selection = Selection.of(files, storage_options)
        TFRecords.__init__(self, selection, features, transform, cache)
        shards = selection.shards
        indexer = Indexer(shards, max_record_bytes, self._replaces, index, storage_options)
        self._reader = Reader(selection, indexer, verify)

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} records in {len(self.files):,} files>"

    def column(self, name: str) -> Any:
        """Return one fixed-shape feature of every record, before any transform.

        It is a tensor `[len(dataset), ...]`, or a list for strings. Every record is read, but no
        other feature is decoded. `name` is the feature's full path.

        Examples:
            >>> tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed("int64")}).column("label")
            tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
        """
        return whole.column(self, name)

    def lengths(self, name: str) -> torch.Tensor:
        """Return each record's `len(sample[name])`, before any crop or transform, as int64.

        The first call takes one pass over the files, whose result is kept as the index is.

        Examples:
            >>> dataset = tio.TFRecordDataset("train.tfrecord", {"tokens": tio.VarLen("int64")})
            >>> dataset.lengths("tokens")
            tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 9])
        """
        found = whole.lengths(self._reader, self.features, name, self._replaces)
        return torch.from_numpy(found.astype("int64"))

    def _decode(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Columns:
        return self._decoder.decode(self._reader.locate(indices), seeds, allocate)

    def _identity(self) -> object:
        reader = self._reader
        return [(shard.size, shard.fingerprint) for shard in reader.shards], reader.spans


def records_of(dataset: Any, user: str) -> tuple[TFRecordDataset, Array | None]:
    """Return the dataset under any Subsets, and the records that they select (None: all)."""
    if type(dataset) is Subset:
        source, numbers = records_of(dataset.dataset, user)
        chosen = in_range(dataset.indices, len(source if numbers is None else numbers))
        return source, chosen if numbers is None else numbers[chosen]
    if not isinstance(dataset, TFRecordDataset):
        raise TypeError(
            f"{user} takes a TFRecordDataset or a Subset of one, not {type(dataset).__name__}. "
            f"To join several, make {user} of each, and give those to Mixture or ConcatDataset."
        )
    if dataset.transform is not None or type(dataset).__getitem__ is not Indexed.__getitem__:
        also = " a prepare= for episodes, or" * (user == "Steps")
        raise ValueError(
            f"{user} makes no sample of a whole record, so it cannot run the dataset's own "
            f"transform or __getitem__. Give {user}{also} a transform= for its own samples."
        )
    return dataset, None
