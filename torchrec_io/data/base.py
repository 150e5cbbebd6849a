"""From records to samples, by a dataset's `features`."""

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

from ... import codec
from ...codec.interface import Allocate
from ...features.blob import Blob
from ...features.decoder import BareDecoder, Decoder, PayloadDecoder, SpecDecoder
from ...features.seeds import Seeds
from ...features.spec import Features, Spec
from ...features.stored import StoredDecoder
from ...records.records import Records
from ...storage.files import Source
from .samples import Samples, Transform, decoded

FeaturesOption: TypeAlias = Features | Spec | type[bytes] | None

_UNKNOWN_BYTES = 1 << 18  # What an image or a tensor of no stated shape is taken to decode to.


class SampleMaker:
    """Decodes and transforms records, for both kinds of dataset.

    Attributes:
        can_be_undecodable: Whether a sound record can still be a bad sample.
        decoded_bytes: About how much a sample holds beyond what its record does.
    """

    def __init__(self, features: FeaturesOption, shards: list[Source]) -> None:
        codec.active()  # Chosen here, so that threads do not race to warn of a missing extension.
        self.decoder: Decoder
        if features is None:
            self.decoder = StoredDecoder(shards)
        elif features is bytes:
            self.decoder = PayloadDecoder()
        elif isinstance(features, Spec):
            self.decoder = BareDecoder(features)
        else:
            self.decoder = SpecDecoder(_copied(features, dict))
        # Without specs nothing is encoded, and asking for the schema would read records.
        self.specs = [] if features is None else [f.spec for f in self.decoder.schema.fields]
        encoded = [spec for spec in self.specs if spec._is_encoded]
        self.can_be_undecodable = bool(encoded)
        self.decoded_bytes = sum(map(_decoded_bytes, encoded))

    @property
    def features(self) -> Any:
        return _copied(self.decoder.features, _FeaturesCopy)

    def samples(
        self,
        records: Records,
        seeds: Seeds,
        allocate: Allocate,
        transform: Transform | None,
        copies: bool = False,
    ) -> Samples:
        decode = partial(self.decoder.decode, records, seeds=seeds)
        return decoded(len(records), decode, seeds, allocate, transform, copies)


def _decoded_bytes(spec: Spec) -> int:
    shape: Any = spec._shape if isinstance(spec, Blob) else None
    return _UNKNOWN_BYTES if shape is None or None in shape else int(math.prod(shape))


class _FeaturesCopy(dict[str, Any]):
    """What `dataset.features` returns. It may be edited to make another dataset with."""

    def __setitem__(self, name: str, spec: Any) -> None:
        warnings.warn(
            "dataset.features is a copy, so this edit does not change what that dataset reads. "
            "Make a new dataset with `dataset.features | {name: spec}`.",
            stacklevel=2,
        )
        super().__setitem__(name, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _copied(features: Any, kind: type[dict[str, Any]]) -> Any:
    if not isinstance(features, Mapping):
        return features
    return kind({name: _copied(value, kind) for name, value in features.items()})
