"""Finding the images and serialized tensors that cannot be decoded, without being given specs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ..codec import reference
from ..codec.interface import Kind
from ..errors import TFRecordError
from ..features import contents, explain
from ..features.explain import Name
from ..features.image import Image
from ..features.tensor import SerializedTensor
from ..records.scanner import Scanner
from ..storage.files import Source

_IMAGE, _TENSOR = Image(), SerializedTensor()
_PROBE_FILES, _PROBE_RECORDS, _PROBE_BYTES = 8, 64, 1 << 24


class Decodables:
    """Learns from the first records of some files which features hold images, and which tensors."""

    def __init__(self, shards: list[Source], max_record_bytes: int) -> None:
        votes: defaultdict[Name, Counter[Image | SerializedTensor | None]] = defaultdict(Counter)
        for shard in shards[:: -(-len(shards) // _PROBE_FILES)]:
            for payload in islice(_first_payloads(shard, max_record_bytes), _PROBE_RECORDS):
                for name, values in _bytes_values(payload).items():
                    votes[name].update(map(_spec_for, filter(None, values[:_PROBE_RECORDS])))
        self._specs = {name: _winner(counts) for name, counts in votes.items()}

    def check(self, payload: bytes, decoded: Counter[str]) -> Iterator[str]:
        """Yield what is wrong with a record's values. Counts the sound ones in `decoded`."""
        found = _bytes_values(payload)
        if self._specs.get(None) and not found:  # An empty record passes for an Example.
            found = {None: [payload]}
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


def _first_payloads(shard: Source, max_record_bytes: int) -> Iterator[bytes]:
    room = _PROBE_BYTES
    with suppress(TFRecordError, OSError):  # The caller meets these again, and reports them.
        scanner = Scanner(shard, max_record_bytes)
        while room > 0 and (records := scanner.take(1)):
            room -= records.nbytes
            if len(records.sift()[0]):
                yield records.payload(0)


def _bytes_values(payload: bytes) -> dict[Name, list[bytes]]:
    if explain.is_foreign(payload):
        return {None: [payload]}
    found = reference.entries(payload, True) or reference.entries(payload, False) or {}
    return {
        (key.decode(errors="replace"), is_list): [
            value
            for kind, values in map(reference.contents, steps)
            if kind is Kind.BYTES
            for value in values
        ]
        for (key, is_list), steps in sorted(found.items())
    }


def _spec_for(value: bytes) -> Image | SerializedTensor | None:
    if contents.image_header(value):
        return _IMAGE
    return _TENSOR if contents.tensor_header(value) else None


def _winner(votes: Counter[Image | SerializedTensor | None]) -> Image | SerializedTensor | None:
    return next((spec for spec in (_IMAGE, _TENSOR) if votes[spec] >= votes.total() / 2 > 0), None)
