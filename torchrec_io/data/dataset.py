"""The map-style dataset."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from ..codec.interface import Allocate, Array
from ..features import tfds
from ..features.seeds import Seeds
from ..features.spec import derived
from ..records.index.find import Indexer, IndexOption
from ..records.reader import Reader
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.discovery.patterns import Files, Selection
from ..storage.files import StorageOptions, StrPath
from ..storage.locate import apply_cache_option
from .batch.maker import FeaturesOption, SampleMaker
from .batch.samples import Samples, Transform
from .indexed import Indexed


class TFRecordDataset(Indexed):
    """Random access to the records of TFRecord files.

    The first time files are opened they are indexed, and compressed ones inflated, into the cache.
    `dataset[i]` is a dict; `dataset[[i, j]]` and `dataset[i:j]` are batches.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        features: A dict of specs; None for every feature as stored; `bytes` for the payloads.
            One `Raw`, `SerializedTensor` or `Image` reads records that are that bare value.
        transform: Maps one sample.
        on_error: "replace" warns of a damaged record or a value that cannot be decoded, and puts
            another sample in its place, the same one each time.
        index: A folder that `build_index` wrote, or a DALI text index for each file.
        verify: False skips the payloads' checksums. Headers are always checked.
        max_record_bytes: A larger record is an error.
        cache: Keeps the remote bytes that are read on local disk, for all workers and ranks.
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

    _schema = derived(lambda self: self._maker.decoder.schema)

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
        apply_cache_option(selection.shards, cache)
        self.transform = transform
        self.class_names: dict[str, list[str]] = {}
        self._maker = SampleMaker(features, selection.shards)
        indexer = Indexer(
            selection.shards, index, max_record_bytes, storage_options, allow_damage=self._replaces
        )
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
        """A copy of the specs in use."""
        return self._maker.features

    @property
    def files(self) -> list[str]:
        """The files' names, as `Origin` numbers them and errors give them."""
        return list(self._reader.names)

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} records in {len(self._reader.shards):,} files>"
        )

    def _samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        return self._maker.samples(self._reader.locate(indices), seeds, allocate, self.transform)

    def _identity(self) -> object:
        reader = self._reader
        return [(shard.size, shard.fingerprint) for shard in reader.shards], reader.spans
