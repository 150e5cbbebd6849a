"""What both datasets do with records once they have them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from ...codec.interface import Allocate
from ...features.bare import BareDecoder
from ...features.decoder import Decoder, SpecDecoder
from ...features.keys import Keys
from ...features.spec import Features, Spec
from ...features.stored import StoredDecoder
from ...records.batch import Records
from ...storage.files import Source
from .rows import Lazy, Transform, apply, samples_of

FeaturesOption: TypeAlias = Features | Spec | type[bytes] | None


class SampleMaker:
    """Turns records into samples, by `features`."""

    def __init__(self, features: FeaturesOption, shards: list[Source]) -> None:
        self._decoder: Decoder | None = None
        if features is None:
            self._decoder = StoredDecoder(shards)
        elif isinstance(features, Spec):
            self._decoder = BareDecoder(features)
        elif features is not bytes:
            self._decoder = SpecDecoder(features)  # type: ignore[arg-type]

    @property
    def features(self) -> Any:
        return bytes if self._decoder is None else self._decoder.features

    def samples(
        self,
        records: Records,
        keys: Keys,
        allocate: Allocate,
        transform: Transform | None,
        copies: bool = False,
    ) -> Sequence[Any]:
        if self._decoder is not None:
            decode = partial(self._decoder.decode, records, keys=keys)
            return samples_of(len(records), decode, keys, allocate, transform, copies)
        payloads = list(map(records.payload, range(len(records))))
        if transform is None:
            return payloads
        return Lazy(
            lambda i: apply(transform, "transform", payloads[i], keys, i, records), len(payloads)
        )
