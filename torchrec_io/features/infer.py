"""Working out specs from the records themselves."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ..codec import memory
from ..codec.interface import Array, Column, Kind, ParseError
from ..errors import FeatureError, printable
from ..records.batch import Records
from ..records.scanner import MAX_RECORD_BYTES, Scanner
from ..storage.files import Source, StorageOptions
from ..storage.patterns import Files, resolve
from ..storage.progress import Progress
from . import image, tensor
from .fixed import Fixed
from .lists import STORED_DTYPES, read_strings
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

    Images are recognised by their headers, not decoded. Bytes alone do not say that they are a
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
class Range:
    low: int | None = None
    high: int | None = None

    def add(self, numbers: Array) -> None:
        if len(numbers):
            low, high = int(numbers.min()), int(numbers.max())
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)


@dataclass
class Contents:
    """What all of a feature's bytes values have been so far. None: not all were that."""

    sizes: Range = field(default_factory=Range)
    is_text: bool = True
    images: set[tuple[str, str]] | None = field(default_factory=set)
    """Formats and modes."""
    tensors: set[str] | None = field(default_factory=set)
    """Dtypes."""
    shape: tuple[int | None, ...] | None = None
    """Of the images or tensors: None in a dimension that varies."""
    ranks: set[int] = field(default_factory=set)

    def add(self, column: Column) -> None:
        self.sizes.add(column.values[:, 1] - column.values[:, 0])
        if self.is_text or self.images is not None or self.tensors is not None:
            for value in dict.fromkeys(read_strings(column, "bytes")):
                self._add_value(value)

    def _add_value(self, value: bytes) -> None:
        if self.is_text:
            self.is_text = "".join(value.decode(errors="surrogateescape").split()).isprintable()
        if self.images is not None:
            try:
                with image.opened(value) as found:
                    self.images.add((str(found.format), found.mode))
                    self._add_shape((found.height, found.width))
                    if found.mode in ("I", "F"):
                        raise ValueError
            except ValueError:
                self.images = None
        if self.tensors is not None:
            try:
                _, dtype, shape = tensor.parse(value)
                if not value.startswith(b"\x08") or value[2:3] != b"\x12":
                    raise ValueError  # Short strings parse as all sorts of things.
                tensor.SerializedTensor()._decode_one(np.frombuffer(value, np.uint8))
                self.tensors.add(dtype)
                self._add_shape(shape)
            except ValueError:
                self.tensors = None

    def _add_shape(self, shape: tuple[int, ...]) -> None:
        self.ranks.add(len(shape))
        pairs = zip(shape if self.shape is None else self.shape, shape, strict=False)
        self.shape = tuple(old if old == new else None for old, new in pairs)

    def blob(self) -> Spec | None:
        """Return the spec of one value, if they are arrays."""
        shape = self.shape if len(self.ranks) == 1 else None
        alike = shape is not None and None not in shape
        if self.images:
            modes = {mode for _, mode in self.images}
            mode = "RGBA" if modes & {"RGBA", "LA"} else "L" if modes <= {"1", "L"} else "RGB"
            return image.Image("I;16" if modes == {"I;16"} else mode, stack=alike)
        if self.tensors:
            dtype = next(iter(self.tensors)) if len(self.tensors) == 1 else None
            return tensor.SerializedTensor(dtype, shape, stack=alike and dtype is not None)
        return None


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

    def add(self, column: Column) -> None:
        self.counts.add(column.counts)
        if column.steps is not None:
            self.steps.add(column.steps)
        self.present += int(
            np.count_nonzero(column.counts if column.steps is None else column.steps)
        )
        if self.kind is Kind.BYTES:
            self.contents.add(column)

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
            self.summaries[each.key, each.spec._is_list].add(column)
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
