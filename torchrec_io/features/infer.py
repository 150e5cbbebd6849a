"""Working out specs from the records themselves."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ..codec import memory
from ..codec.interface import Column, Kind, ParseError
from ..errors import FeatureError, printable
from ..records.batch import Records
from ..records.scanner import MAX_RECORD_BYTES, Scanner
from ..storage.files import Source, StorageOptions
from ..storage.patterns import Files, resolve
from ..storage.progress import Progress
from .contents import Contents, Range, describe_bad
from .fixed import Fixed
from .lists import STORED_DTYPES
from .sequences import FeatureList, VarLen
from .spec import Spec
from .stored import Kinds, as_stored, name_in_sample, survey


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
        max_record_bytes: A larger record is an error.
        storage_options: Passed to fsspec.

    Example:
        >>> features = tio.infer_features("train.tfrecord")
        >>> features["label"], features["tokens"], features["photo"]
        (Fixed('int64'), VarLen('int64'), Image())
    """
    census = Census()
    for records in read_all(resolve(files, storage_options), limit, max_record_bytes):
        census.add(records)
    for name, summary in census.summaries.items():
        if (images := summary.contents.images) and images.bad:
            warnings.warn("\n".join(describe_bad(name, images)), stacklevel=2)
    return census.features()


def read_all(shards: list[Source], limit: int | None, max_record_bytes: int) -> Iterator[Records]:
    """Yield the first `limit` records in blocks, checked, under a progress bar."""
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}.")
    left = limit or 2**63
    with Progress("Reading", sum(shard.size for shard in shards)) as bar:
        for shard in shards:
            scanner, unreported = Scanner(shard, max_record_bytes), shard.size
            while left and (records := scanner.take(min(left, 1024), 1 << 24)):
                records.verify()
                left -= len(records)
                bar.update(size := min(records.nbytes, unreported))
                unreported -= size
                yield records
            if not left:
                return
            bar.update(unreported)


class MixedKindsError(FeatureError):
    """A key has one kind in some records, and another in others."""


@dataclass
class Summary:
    """What is known about one key."""

    kind: Kind | None = None
    present: int = 0
    """The number of records in which it has a value or a step."""
    counts: Range = field(default_factory=Range)
    """Values a record or, for a feature list, a step."""
    steps: Range = field(default_factory=Range)
    contents: Contents = field(default_factory=Contents)

    def add(self, column: Column, records: Records) -> None:
        self.counts.add(column.counts)
        if column.steps is not None:
            self.steps.add(column.steps)
        self.present += int(
            np.count_nonzero(column.counts if column.steps is None else column.steps)
        )
        if self.kind is Kind.BYTES:
            self.contents.add(column, records)

    @property
    def stored_dtype(self) -> str:
        return STORED_DTYPES[self.kind or Kind.BYTES]

    def spec(self) -> Spec:
        dtype = self.stored_dtype
        count = self.counts.high if self.counts.low == self.counts.high else None
        if self.kind is Kind.BYTES:
            if blob := self.contents.blob():
                return blob if count == 1 else VarLen(blob)
            dtype = "str" if self.contents.is_text and self.contents.sizes.high else "bytes"
        return Fixed(dtype, () if count == 1 else (count,)) if count else VarLen(dtype)


class Census:
    """Summarises every key of the records that it is shown."""

    def __init__(self) -> None:
        self.records = 0
        self.summaries: dict[tuple[str, bool], Summary] = {}
        self._kinds: Kinds = {}
        self._decoder = as_stored({})

    def add(self, records: Records) -> None:
        parsed = None
        with suppress(ParseError):
            parsed = self._decoder.parse(records, memory.empty)
        # A key of no kind so far is read as bytes, and may have just become that.
        if parsed is None or parsed.has_others or not self._kinds or not all(self._kinds.values()):
            self._learn(records)
            parsed = self._decoder.parse(records, memory.empty)
        for each, column in zip(self._decoder.fields, parsed.columns, strict=True):
            self.summaries[each.key, each.spec._is_list].add(column, records)
        self.records += len(records)

    def _learn(self, records: Records) -> None:
        kinds = survey(records, self._kinds)
        if any(len(seen) > 1 for seen in kinds.values()):
            raise self._conflict(records)
        for (name, is_list), seen in kinds.items():
            if (name, is_list) not in self.summaries:
                self.summaries[name, is_list] = summary = Summary()
                if self.records:  # The records before these lacked it.
                    (summary.steps if is_list else summary.counts).add(np.zeros(1))
            self.summaries[name, is_list].kind = next(iter(seen), None)
        self._kinds, self._decoder = kinds, as_stored(kinds)

    def _conflict(self, records: Records) -> FeatureError:
        kinds, row = self._kinds, -1
        while not (mixed := [key for key, seen in kinds.items() if len(seen) > 1]):
            row += 1
            kinds = survey(records[row : row + 1], kinds)
        return MixedKindsError(
            f'{records.place(row)}: feature "{printable(mixed[0][0])}" is stored both as '
            f"{' and as '.join(map(str, sorted(kinds[mixed[0]])))}, so no one spec reads it. "
            "Use features=None."
        )

    def features(self) -> dict[str, Spec]:
        features = {}
        for (name, is_list), summary in sorted(self.summaries.items()):
            label = name_in_sample(name, is_list, self._kinds)
            spec = FeatureList(summary.spec()) if is_list else summary.spec()
            features[label] = spec if label == name else replace(spec, key=name)
        return features
