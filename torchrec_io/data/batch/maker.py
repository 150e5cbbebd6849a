"""What both datasets do with records once they have them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from ... import codec
from ...codec.interface import Allocate
from ...features.bare import BareDecoder
from ...features.blob import Blob
from ...features.decoder import Decoder, SpecDecoder
from ...features.fields import flatten
from ...features.hash import Hash
from ...features.seeds import Seeds
from ...features.spec import Features, Spec
from ...features.stored import StoredDecoder
from ...records.records import Records
from ...storage.files import Source
from .rows import Lazy, Transform, apply, samples_of

FeaturesOption: TypeAlias = Features | Spec | type[bytes] | None


class SampleMaker:
    """Turns records into samples, by `features`."""

    def __init__(self, features: FeaturesOption, shards: list[Source]) -> None:
        codec.active()  # Chosen here, so that threads do not race to warn of a missing extension.
        self._decoder: Decoder | None = None
        if features is None:
            self._decoder = StoredDecoder(shards)
        elif isinstance(features, Spec):
            self._decoder = BareDecoder(features)
        elif features is not bytes:
            self._decoder = SpecDecoder(features)  # type: ignore[arg-type]
        self.fields = [] if features is None or features is bytes else flatten(features)  # type: ignore[arg-type]
        specs = [field.spec for field in self.fields]
        self.reads_batches_together = bool(specs) and all(map(_ignores_neighbours, specs))
        self.can_be_undecodable = any(spec._is_encoded for spec in specs)

    @property
    def features(self) -> Any:
        return bytes if self._decoder is None else self._decoder.features

    def samples(
        self,
        records: Records,
        seeds: Seeds,
        allocate: Allocate,
        transform: Transform | None,
        copies: bool = False,
    ) -> Sequence[Any]:
        if self._decoder is not None:
            decode = partial(self._decoder.decode, records, seeds=seeds)
            return samples_of(len(records), decode, seeds, allocate, transform, copies)
        payloads = list(map(records.payload, range(len(records))))
        if transform is None:
            return payloads
        return Lazy(
            lambda i: apply(transform, "transform", payloads[i], seeds, i, records), len(payloads)
        )


def inner_spec(spec: Any) -> Any:
    """Return the spec that a sequence or a wrapper holds, or None."""
    return getattr(spec, "_item", None) or getattr(spec, "spec", None)


def _ignores_neighbours(spec: Any) -> bool:
    """Whether a sample is the same whichever records it is decoded with.

    An empty sequence of tensors or images takes the shape of those beside it, and the alignment of
    tensors in a list depends on those before them.
    """
    if (inner := inner_spec(spec)) is None:
        return spec._stacks or not isinstance(spec, Blob)
    return isinstance(inner, Hash) or (not isinstance(inner, Blob) and _ignores_neighbours(inner))
