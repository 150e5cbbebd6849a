"""Infers specs from the records themselves."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ..codec import memory
from ..codec.interface import Column, Kind, ParseError
from ..records.reader import read_all
from ..records.records import Records
from ..records.scanner import MAX_RECORD_BYTES
from ..storage.discovery.patterns import Files, Selection
from ..storage.files import StorageOptions
from .contents import Contents, extremes
from .decoder import SpecDecoder
from .explain import bad_images
from .fixed import Fixed
from .lists import STORED_DTYPES
from .sequences import FeatureList, VarLen
from .spec import Spec
from .stored import Kinds, as_stored, name_in_sample, survey

_FEW_KEYS = 64  # Up to this many keys are looked for in every record, even if they are rare.
_MAX_COUNTS = 1 << 23  # Parsing makes a count for each key and record.


def infer_features(
    files: Files,
    *,
    limit: int | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> dict[str, Spec]:
    """Read the records, and return the tightest specs that hold for all of them.

    Images are recognised by their headers, not decoded. If most of a feature's values are images,
    its spec is an `Image`, and a warning names the others. Bytes alone do not say that they are a
    `Raw` array, so such a feature comes back as `Fixed(bytes)`.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        limit: Reads only the first so many records.
        max_record_bytes: A larger record is an error. The default is 2 GiB.
        storage_options: Passed to fsspec.

    Examples:
        >>> features = tio.infer_features("train.tfrecord")
        >>> features["label"], features["tokens"], features["photo"]
        (Fixed('int64'), VarLen('int64'), Image())
    """
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}.")
    census = Census(read_all(Selection.of(files, storage_options), limit, max_record_bytes))
    for name, summary in census.summaries.items():
        if lines := bad_images(name, summary.contents):
            warnings.warn("\n".join(lines), stacklevel=2)
    return census.features()


@dataclass
class Summary:
    """What is known about one key."""

    kind: Kind | None = None
    present: int = 0
    """The number of records in which the key has a value or a step."""
    counts: set[int] = field(default_factory=set)
    """The extremes of the number of values in a record or, for a feature list, in a step."""
    steps: set[int] = field(default_factory=set)
    largest: float = 0
    """The greatest magnitude of a float."""
    contents: Contents = field(default_factory=Contents)

    def add(self, column: Column, records: Records) -> None:
        self.counts |= extremes(column.counts)
        if column.steps is not None:
            self.steps |= extremes(column.steps)
        by_record = column.counts if column.steps is None else column.steps
        self.present += int(np.count_nonzero(by_record))
        if self.kind is Kind.BYTES:
            self.contents.add(column, records)
        elif self.kind is Kind.FLOAT:
            self.largest = float(np.fmax.reduce(abs(column.values), initial=self.largest))

    @property
    def stored_dtype(self) -> str:
        return STORED_DTYPES[self.kind or Kind.BYTES]

    def spec(self) -> Spec:
        dtype = self.stored_dtype
        count = max(self.counts) if len(self.counts) == 1 else None
        if self.kind is Kind.BYTES:
            if blob := self.contents.blob():
                return blob if count == 1 else VarLen(blob)
            dtype = "str" if self.contents.is_text and any(self.contents.sizes) else "bytes"
        return Fixed(dtype, () if count == 1 else (count,)) if count else VarLen(dtype)


class Census:
    """Summarises every key of the records that it is shown.

    Each block of records is parsed only for the keys that it or its neighbours have, so the time
    for a record does not grow with the number of keys in the whole data set.
    """

    def __init__(self, blocks: Iterable[Records] = ()) -> None:
        self.records = 0
        self._summaries: dict[tuple[str, bool], Summary] = {}
        self._kinds: Kinds = {}
        self._decoder: SpecDecoder | None = None
        """The last block's decoder, if it is likely to fit the next block too."""
        for records in blocks:
            self.add(records)

    @property
    def summaries(self) -> dict[tuple[str, bool], Summary]:
        for (_, is_list), summary in self._summaries.items():
            if summary.present < self.records:  # Also those in which it was not looked for.
                (summary.steps if is_list else summary.counts).add(0)
        return self._summaries

    def add(self, records: Records) -> None:
        decoder, parsed = self._decoder, None
        if decoder and len(decoder.fields) * len(records) <= _MAX_COUNTS:
            with suppress(ParseError):
                parsed = decoder.parse(records, memory.empty)
        if decoder is None or parsed is None or parsed.has_others:
            kinds = self._learn(records)
            if len(kinds) * len(records) > _MAX_COUNTS and len(records) > 1:
                step = max(1, _MAX_COUNTS // len(kinds))
                for first in range(0, len(records), step):
                    self.add(records[first : first + step])
                return
            decoder = as_stored(kinds)
            parsed = decoder.parse(records, memory.empty)
        summaries = [self._summaries[each.key, each.spec._is_list] for each in decoder.fields]
        for summary, column in zip(summaries, parsed.columns, strict=True):
            summary.add(column, records)
        self.records += len(records)
        in_use = sum(len(column.values) > 0 for column in parsed.columns)
        # A key with no kind so far is parsed as bytes. Only a new survey notices if it is bytes.
        have_kinds = all(each.kind for each in summaries)
        are_mostly_used = 0 < len(summaries) <= 2 * in_use + _FEW_KEYS
        self._decoder = decoder if have_kinds and are_mostly_used else None

    def _learn(self, records: Records) -> Kinds:
        """Note the records' keys, and return those to parse."""
        kinds = survey(records, self._kinds, may_mix=False)
        self._kinds |= kinds
        for key, seen in kinds.items():
            self._summaries.setdefault(key, Summary()).kind = next(iter(seen), None)
        return self._kinds if len(self._kinds) <= _FEW_KEYS else kinds

    def features(self) -> dict[str, Spec]:
        features = {}
        for (name, is_list), summary in sorted(self.summaries.items()):
            label = name_in_sample(name, is_list, self._kinds)
            spec = FeatureList(summary.spec()) if is_list else summary.spec()
            features[label] = spec if label == name else replace(spec, key=name)
        return features
