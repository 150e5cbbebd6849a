"""`verify --decode`: finding undecodable images and serialized tensors, without specs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ..errors import TFRecordError
from ..features import contents, explain
from ..features.explain import Name
from ..features.image import Image
from ..features.tensor import SerializedTensor
from ..records.scanner import Scanner
from ..storage.files import Source
from .record import Record, decode

_IMAGE, _TENSOR = Image(), SerializedTensor()
_PROBE_FILES, _PROBE_RECORDS, _PROBE_BYTES = 8, 64, 1 << 24


class DecodeChecker:
    """Decodes the features that hold images or tensors in the first records of a few shards."""

    def __init__(self, shards: list[Source], max_record_bytes: int) -> None:
        votes: defaultdict[Name, Counter[Image | SerializedTensor | None]] = defaultdict(Counter)
        for shard in shards[:: -(-len(shards) // _PROBE_FILES)]:
            for record in islice(_first_records(shard, max_record_bytes), _PROBE_RECORDS):
                for name, values in _bytes_values(record).items():
                    votes[name].update(map(_spec_for, filter(None, values[:_PROBE_RECORDS])))
        self._specs = {name: _majority(counts) for name, counts in votes.items()}

    def check(self, record: Record, decoded: Counter[str]) -> Iterator[str]:
        """Yield a message for each undecodable value, and count the others in `decoded`."""
        found = _bytes_values(record)
        if self._specs.get(None) and not found:  # An empty record parses as an Example.
            found = {None: [record.payload]}
        for name, values in found.items():
            for number, value in enumerate(values):
                # An image is decoded wherever it turns up.
                spec = self._specs.get(name) or (_IMAGE if contents.image_header(value) else None)
                if spec is None:
                    continue
                if problem := contents.fault(spec, value):
                    which = f"at value {number} " if len(values) > 1 else ""
                    yield explain.about(name, which + problem)
                else:
                    decoded["images" if spec is _IMAGE else "tensors"] += 1


def _first_records(shard: Source, max_record_bytes: int) -> Iterator[Record]:
    budget = _PROBE_BYTES
    with suppress(TFRecordError, OSError):  # The caller meets these again, and reports them.
        scanner = Scanner(shard, max_record_bytes)
        while budget > 0 and (records := scanner.take(1)):
            budget -= records.nbytes
            yield from decode(records.sift()[0], errors="replace")


def _bytes_values(record: Record) -> dict[Name, Sequence[bytes]]:
    if record.is_bare:
        return {None: [record.payload]}
    found = {(name, False): feature.blobs for name, feature in record.features.items()}
    for name, steps in record.lists.items():
        found[name, True] = [value for step in steps for value in step.blobs]
    return dict(sorted(found.items()))


def _spec_for(value: bytes) -> Image | SerializedTensor | None:
    if contents.image_header(value):
        return _IMAGE
    return _TENSOR if contents.tensor_header(value) else None


def _majority(votes: Counter[Image | SerializedTensor | None]) -> Image | SerializedTensor | None:
    return next((spec for spec in (_IMAGE, _TENSOR) if votes[spec] >= votes.total() / 2 > 0), None)
