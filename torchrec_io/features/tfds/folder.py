"""A TFDS folder: its version, its splits, and the records that a split names.

A slice of a split, such as `train[:90%]`, has TFDS's syntax and rounding.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from ...errors import TFRecordError, printable
from ...storage.discovery.patterns import Selection, Span, open_all
from ...storage.files import Location, decode_text

_INFO = "dataset_info.json"
_MAX_INFLATED_TEXT = 1 << 28
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SIZES = ("numBytes", "num_bytes", "numShards", "num_shards")
_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_SLICE = re.compile(rf"([\w-]+)(?:\[\s*{_BOUND}\s*(:)?\s*{_BOUND}\s*\])?")


class Folder:
    """One version of a data set, as its `dataset_info.json` describes it."""

    def __init__(self, location: Location) -> None:
        self.location = _find_version(location)
        info = self.json(_INFO)
        try:
            self._name = str(info["name"])
            file_format = str(info.get("fileFormat", info.get("file_format", "tfrecord")))
            formats = [file_format, *info.get("alternativeFileFormats", [])]
            self._entries = {split["name"]: split for split in info.get("splits", [])}
            self.splits = {
                name: [int(n) for n in split.get("shardLengths", split.get("shard_lengths", []))]
                for name, split in self._entries.items()
            }
            """The record count of each shard of each split."""
            if any(n < 0 for lengths in self.splits.values() for n in lengths):
                raise ValueError("shardLengths has a negative count")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self.broken(_INFO, error) from None
        if "tfrecord" not in formats:
            name = "ArrayRecord" if file_format == "array_record" else printable(file_format)
            raise TFRecordError(
                f"{self.location.name} holds {name} files, not TFRecord files. Prepare the data "
                'set with file_format="tfrecord".'
            )

    def text(self, name: str) -> str | None:
        try:
            file = (self.location / name).open()
        except PermissionError:
            # A bucket that may not be listed says that of a file that it lacks.
            if name == _INFO or not self.location.is_remote:
                raise
            return None
        if file is None:
            return None
        content = file.read()
        try:
            if content.startswith(b"\x1f\x8b"):  # As `gsutil cp -z json` stores it.
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(_MAX_INFLATED_TEXT)
        except (OSError, EOFError, zlib.error) as error:
            raise self.broken(name, error) from None
        return decode_text(content)

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in (self.text(name) or "").split("\n") if line.strip()]

    def json(self, name: str) -> Any:
        """Return a metadata file's content, or None if there is no such file."""
        text = self.text(name)
        try:
            return text if text is None else json.loads(text) or {}
        except (ValueError, RecursionError) as error:
            raise self.broken(name, error) from None

    def broken(self, name: str, error: Exception) -> TFRecordError:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else printable(str(error))
        return TFRecordError(
            f"{(self.location / name).name} is broken: {reason}. Restore it, or read the shards "
            "without from_tfds."
        )

    def shards(self, split: str | None = None) -> list[tuple[Location, int]]:
        """Return where the shards of a split, or of all, should be, and their record counts."""
        return [
            (self.location / self._shard_name(name, number), count)
            for name in (self.splits if split is None else [split])
            for number, count in enumerate(self.splits[name])
        ]

    def select(self, split: str) -> Selection:
        """Open the shards that hold the records of a split, or of a sum of slices."""
        shards: dict[tuple[str, int], int] = {}
        spans = []
        for part in str(split).split("+"):
            for name, low, high in self._parse(part.strip()):
                lengths = self.splits[name]
                total = sum(lengths)
                for number, first in enumerate(accumulate(lengths[:-1], initial=0)):
                    start, stop = max(low - first, 0), min(high - first, lengths[number])
                    # A shard that is said to be empty is opened too, to check that it is.
                    if start < stop or (low, high) == (0, total):
                        shard = shards.setdefault((name, number), len(shards))
                        spans.append(Span(shard, start, stop))
        if not spans:
            raise ValueError(f"The split {split!r} has no records.")
        locations = [self.location / self._shard_name(*shard) for shard in shards]
        sources = open_all(locations, f"The split {split!r} of {self.location.name}")
        return Selection(sources, spans, [self.splits[name][number] for name, number in shards])

    def _parse(self, part: str) -> Iterator[tuple[str, int, int]]:
        """Yield each split that one part of a sum names, with its first record and its end."""
        if (match := _SLICE.fullmatch(part)) is None:
            raise _unreadable(part)
        name = match[1]
        if part != "all" and name not in self.splits:
            known = list(self.splits)
            raise ValueError(f"{self.location.name} has no split {name!r}. It has: {known}.")
        for each in self.splits if part == "all" else [name]:
            claims_data = any(self._entries[each].get(key) not in (None, 0, "0") for key in _SIZES)
            if lengths := self.splits[each]:
                yield each, *_bounds(match, lengths)
            elif claims_data or part != "all":
                raise self.broken(_INFO, ValueError(f"the split {each!r} has no shardLengths"))

    def _shard_name(self, split: str, number: int) -> str:
        count = len(self.splits[split])
        index, total = (f"{n:0{max(5, len(str(count)))}d}" for n in (number, count))
        values = {
            "DATASET": self._name,
            "SPLIT": split,
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": index,
            "NUM_SHARDS": total,
            "SHARD_X_OF_Y": f"{index}-of-{total}",
        }
        template = str(self._entries[split].get("filepathTemplate") or _TEMPLATE)
        return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


def is_version(location: Location) -> bool:
    return (location / _INFO).open() is not None


def _find_version(location: Location, is_config: bool = False) -> Location:
    """Go down from a data set's folder, through its only config, to its latest version."""
    if is_version(location):
        return location
    children = location.children()
    inside = [child for child in children or () if not child.basename.startswith(".")]
    versions = [child for child in inside if re.fullmatch(r"\d+\.\d+\.\d+", child.basename)]
    versions.sort(key=lambda child: tuple(map(int, child.basename.split("."))), reverse=True)
    for version in versions:
        if is_version(version):
            return version
    found = {}
    if not is_config:
        for child in inside[:100]:
            with suppress(FileNotFoundError):
                found[child.basename] = _find_version(child, is_config=True)
    if len(found) > 1:
        raise ValueError(f"{location.name} holds several data sets. Choose one: {list(found)}.")
    if not found:
        problem = (
            "does not exist" if children is None else f"has no {_INFO}, nor a version with one"
        )
        raise FileNotFoundError(f"The TFDS folder {location.name} {problem}.")
    return found.popitem()[1]


def _bounds(match: re.Match[str], lengths: list[int]) -> tuple[int, int]:
    """Return the slice's first record and its end, in a split whose shards have these lengths."""
    text, (name, low, low_unit, colon, high, high_unit) = match[0], match.groups()
    unit, total = low_unit or high_unit, sum(lengths)
    is_one_shard = unit == "shard" and not colon and not high
    if not (text == name or colon or is_one_shard) or high_unit not in (None, unit):
        raise _unreadable(text)

    def number(digits: str | None) -> int | None:
        if digits is None:
            return None
        try:
            return round(float(digits) * total / 100) if unit == "%" else int(digits)
        except ValueError:
            raise _unreadable(text) from None

    start, stop = number(low) or 0, number(high)
    if unit == "shard":
        if is_one_shard:
            stop = start + 1
        # TFDS counts a stop of 0 from the end.
        return sum(lengths[:start]), sum(lengths[: stop or None])
    if max(abs(start), abs(stop or 0)) > total:
        raise ValueError(f"The split {text!r} reaches past its {total:,} records.")
    start, stop, _ = slice(start, stop).indices(total)
    return start, stop


def _unreadable(text: str) -> ValueError:
    return ValueError(
        f'Cannot read the split {text!r}. Examples: "train", "train[:90%]", "train[10:20]", '
        '"train[:2shard]", "train+test", "all".'
    )
