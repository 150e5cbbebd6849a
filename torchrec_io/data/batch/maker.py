"""What both datasets do with records once they have them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ...codec import memory
from ...codec.interface import Allocate
from ...features.decoder import Decoder, SpecDecoder
from ...features.spec import Features
from ...features.stored import StoredDecoder
from ...records.batch import Records
from ...storage.files import Source
from .rows import Block, Rows, Transform, with_specs

FeaturesOption: TypeAlias = Features | type[bytes] | None


class SampleMaker:
    """Turns records into samples, by `features`."""

    def __init__(self, features: FeaturesOption, shards: list[Source]) -> None:
        self._decoder: Decoder | None = None
        if features is None:
            self._decoder = StoredDecoder(shards)
        elif features is not bytes:
            self._decoder = SpecDecoder(features)  # type: ignore[arg-type]

    @property
    def features(self) -> Any:
        return bytes if self._decoder is None else self._decoder.features

    def samples(
        self, records: Records, transform: Transform | None, allocate: Allocate = memory.empty
    ) -> Sequence[Any]:
        """Return the samples for `collate`. Without a transform, they are not even made yet."""
        if self._decoder is None or not len(records):
            payloads = map(records.payload, range(len(records)))
            return list(map(transform, payloads) if transform else payloads)
        if transform is None:
            return Rows(Block(records, self._decoder, allocate))
        block = Block(records, self._decoder, memory.empty)
        return [with_specs(transform(block.sample(i)), block.fields) for i in range(len(block))]
