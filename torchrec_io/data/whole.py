"""One feature of a dataset's every record: its values, or its lengths."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..codec import memory
from ..codec.interface import Array
from ..errors import TFRecordError, printable
from ..features import dtypes, explain
from ..features.audio import Audio
from ..features.columns import Columns
from ..features.decoder import SpecDecoder
from ..features.encoded import Encoded
from ..features.fields import flatten
from ..features.fixed import Fixed
from ..features.raw import Raw
from ..features.seeds import zero_seeds
from ..features.sequences import FeatureList, VarLen
from ..features.spec import Spec
from ..features.values import joined, rows_of
from ..records.index.lengths import BYTES, STEPS, VALUES, LengthIndex, warn_if_absent
from ..records.reader import Reader
from ..records.records import Records
from ..storage.cache import with_retries
from ..storage.progress import Progress
from ..storage.threads import cpu_count, in_threads
from .bad_samples import split_at_bad
from .transfer.tensors import to_torch

_BYTES_AT_ONCE = 1 << 23


def column(dataset: Any, name: str) -> Any:
    """Return a fixed-shape feature of every record, with bad ones replaced as in a sample."""
    alone = copy.copy(dataset)
    alone._decoder, alone.transform = _decoder_of(dataset.features, name), None
    spec = alone._decoder.fields[0].spec
    varies = f'"{printable(name)}" varies in shape, so it has no column. See dataset.lengths.'
    if spec._is_ragged or isinstance(spec, Audio):
        raise ValueError(varies)
    if not len(dataset):
        return to_torch(spec._no_items() if spec._stacks else [])

    def read(indices: Array) -> Any:
        (values,) = alone._samples(indices, zero_seeds(len(indices)), np.empty).columns.values
        return values

    values = joined(_in_parts(dataset._reader, read))
    if isinstance(values, list) and not isinstance(spec, Fixed):  # That lists only strings.
        raise ValueError(varies)
    return to_torch(values)


def lengths(reader: Reader, features: Any, name: str, allow_damage: bool) -> Array:
    """Return each record's `len(sample[name])`, as int32. A bad record's, if allowed, is 0."""
    decoder = _decoder_of(features, name)
    _, key, spec, _ = decoder.fields[0]
    if (counted := _counted(spec)) is not None:
        found = with_retries(
            partial(_read, reader, LengthIndex.of(key), allow_damage, *counted, key)
        )
        if found is not None:
            return found
    if spec._shape == () and spec._stacks and not spec._is_sequence:
        raise _no_length(name)
    # Only decoding tells, or else says what is wrong.
    if isinstance(spec, Audio):
        decoder = SpecDecoder({name: replace(spec._for_lengths(), key=key)})
    measure = partial(_decoded_lengths, decoder, allow_damage)
    if isinstance(spec, Encoded) and not isinstance(spec, Audio):
        # Nothing would tell when the user's decoder has changed, so its lengths are not kept.
        parts = _in_parts(reader, lambda indices: measure(reader.locate(indices))[VALUES])
        return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)
    # Such lengths are kept for this spec alone.
    kind = LengthIndex.of(repr((decoder.fields, allow_damage)), measure)
    found = with_retries(partial(_read, reader, kind, allow_damage, VALUES, 1, key))
    assert found is not None
    return found


def _in_parts(reader: Reader, read: Callable[[Array], Any]) -> list[Any]:
    """Call `read` with the indices of all records, a few megabytes at a time, on threads."""
    if not (count := len(reader)):
        return []
    record_bytes = sum(shard.size for shard in reader.shards) / sum(reader.counts)
    step = math.ceil(_BYTES_AT_ONCE / record_bytes)

    def read_part(start: int) -> Any:
        found = read(indices := np.arange(start, min(start + step, count)))
        bar.add(int(len(indices) * record_bytes))
        return found

    with Progress("Reading", int(count * record_bytes)) as bar:
        return in_threads(read_part, range(0, count, step), min(cpu_count(), 8))


def _decoder_of(features: Any, name: str) -> SpecDecoder:
    if not isinstance(features, Mapping):
        raise TypeError("A feature can be named only if features= is a dict of specs.")
    if name not in (fields := {field.name: field for field in flatten(features)}):
        raise explain.unknown_name_error("There is no feature", name, list(fields))
    _, key, spec, _ = fields[name]
    if not spec._follows:
        return SpecDecoder(features, only=name)
    if not spec._is_stored:
        raise ValueError(f'"{printable(name)}" comes from decoding an image. Read it with Loader.')
    stored = VarLen("float32", spec._step_width, key=key)  # Boxes are counted without their image.
    return SpecDecoder({name: FeatureList(stored) if spec._is_list else stored})


def _counted(spec: Spec) -> tuple[int, int] | None:
    """Return the index's column that a sample's length follows from, and what to divide it by."""
    if spec._is_sequence and not getattr(spec, "lengths", ()):
        return STEPS if spec._is_list else VALUES, spec._step_width
    if isinstance(spec, Raw) and spec.shape[:1] == (-1,) and all(rest := spec._shape[1:]):  # type: ignore[index]
        return BYTES, math.prod(rest) * dtypes.DTYPES[spec.dtype].itemsize  # type: ignore[arg-type]
    return (BYTES, 1) if type(spec) is Fixed and (spec.dtype, spec.shape) == ("bytes", ()) else None


def _read(
    reader: Reader, kind: type[LengthIndex], allow_damage: bool, column: int, unit: int, key: str
) -> Array | None:
    """Return the reader's records' lengths, or None if some record does not fit its spec."""
    indexes: list[Any] = reader.indexer.for_kind(kind, allow_damage).ensure_local()
    for source, index, count in zip(reader.shards, indexes, reader.counts, strict=True):
        if index.header.records != count:
            raise source.changed()
    found, at = np.empty(len(reader), np.int32), 0
    for shard, start, stop in reader.spans:
        amounts = indexes[shard].column(column)[start:stop]
        # Several values, or none where a default may serve, are for the spec to judge.
        is_one = column != BYTES or (indexes[shard].column(VALUES)[start:stop] == 1).all()
        if not is_one or (column == BYTES and not amounts.all()) or (amounts % unit).any():
            return None
        found[at : at + stop - start], at = amounts // unit, at + stop - start
    warn_if_absent(key, indexes)
    return found


def _decoded_lengths(decoder: SpecDecoder, skips: bool, records: Records) -> Array:
    def decode(rows: Array) -> Columns:
        return decoder.decode(records[rows], zero_seeds(len(rows)), memory.empty)

    found, everything = np.zeros((3, len(records)), np.int32), np.arange(len(records))
    for rows, outcome in split_at_bad(decode, everything, skips):
        if not isinstance(outcome, TFRecordError):
            samples = rows_of(outcome.values[0])
            if any(getattr(sample, "ndim", 1) == 0 for sample in samples):
                raise _no_length(decoder.fields[0].name)
            found[VALUES, rows] = list(map(len, samples))
    return found


def _no_length(name: str) -> ValueError:
    return ValueError(f'"{printable(name)}" is one number, which has no length.')
