"""The base class of TFRecordDataset and TFRecordStream."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from .. import codec
from ..features import tfds
from ..features.decoder import SpecDecoder
from ..features.spec import Features, Spec
from ..features.stored import StoredDecoder
from ..storage.discovery.patterns import Selection
from ..storage.files import StrPath
from .batch.samples import Transform
from .compat.torch import StandIn

FeaturesOption: TypeAlias = Features | Spec | type[bytes] | None


class TFRecords:
    """Some shards, and the specs by which their records become samples."""

    def __init__(
        self, selection: Selection, features: Any, transform: Transform | None, cache: bool
    ) -> None:
        codec.active()  # Chosen here, so that threads do not race to warn of a missing extension.
        if cache not in (True, False, None):
            raise ValueError(
                f"cache must be True or False, not {cache!r}. TORCHREC_IO_CACHE chooses the folder."
            )
        if cache and any(shard.location.is_remote for shard in selection.shards):
            from ..storage.remote import add_mirrors  # fsspec is slow to import.

            add_mirrors(selection.shards)
        self.transform, self._selection = transform, selection
        self.class_names: dict[str, list[str]] = {}
        self._decoder: SpecDecoder | StoredDecoder
        if features is None:
            self._decoder = StoredDecoder(selection.shards)
        else:
            self._decoder = SpecDecoder(_copied(features, dict))
        # Without specs, asking for the schema would read records.
        self._specs = [] if features is None else [f.spec for f in self._decoder.schema.fields]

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

        Examples:
            >>> episodes = tio.TFRecordDataset.from_tfds("robot", "train", select=["steps/action"])
            >>> sorted(list(episode["steps"]["action"].shape) for episode in episodes)
            [[2, 2], [3, 2], [4, 2]]
        """
        selection, features, class_names = tfds.open_split(directory, split, select, options)
        dataset = cls(selection, features, **options)
        dataset.class_names = class_names
        return dataset

    @property
    def features(self) -> Any:
        """A copy of the specs in use."""
        return _copied(self._decoder.features, _FeaturesCopy)

    @property
    def files(self) -> list[str]:
        """The files' names, as `Origin` numbers them and errors give them."""
        return [shard.name for shard in self._selection.shards]


class _FeaturesCopy(StandIn, dict[str, Any], plain=dict):
    """What `dataset.features` returns. It may be edited to make another dataset with."""

    def __setitem__(self, name: str, spec: Any) -> None:
        warnings.warn(
            "dataset.features is a copy, so this edit does not change what that dataset reads. "
            "Make a new dataset with `dataset.features | {name: spec}`.",
            stacklevel=2,
        )
        super().__setitem__(name, spec)


def _copied(features: Any, kind: type[dict[str, Any]]) -> Any:
    if not isinstance(features, Mapping):
        return features
    return kind({name: _copied(value, kind) for name, value in features.items()})
