"""Opening a command's FILES, which may be TFDS folders, and reading their records."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import TFRecordError
from ..features.tfds import read_class_names, schema
from ..features.tfds.folder import Folder, is_version
from ..features.tfds.specs import MAX_INFLATED_BYTES
from ..records.index.find import Indexer
from ..records.records import Records
from ..records.scanner import Scanner
from ..storage.discovery.patterns import Selection, Span, resolve, shards_at
from ..storage.files import Location, Source, open_each
from ..storage.locate import locate
from ..storage.threads import each_file
from .command import counted


@dataclass
class Data:
    """The shards that FILES names, and what TFDS metadata says about them."""

    shards: list[Source] = field(default_factory=list)
    spans: list[Span] | None = None
    """The records of `--split`."""
    folders: list[Folder] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """Each shard's record count according to TFDS, by shard name."""
    missing: list[str] = field(default_factory=list)
    """The shards that TFDS lists, but that are not there."""
    broken: dict[str, TFRecordError] = field(default_factory=dict)
    """TFDS folders whose metadata cannot be used."""

    @property
    def selection(self) -> Selection:
        return Selection(self.shards, self.spans or [Span(n) for n in range(len(self.shards))])

    def describe(self) -> tuple[schema.Description, dict[str, list[str]]]:
        """Return the schema and the class names, if there is exactly one TFDS folder."""
        if len(self.folders) == 1:
            try:
                found = schema.read(self.folders[0], self.selection, MAX_INFLATED_BYTES)
                return found, read_class_names(self.folders[0], found, found.label_files)
            except TFRecordError as error:  # The records can still be read without a schema.
                warnings.warn(str(error), stacklevel=1)
        return schema.Description(), {}


def open_data(args: Namespace, warn: bool = True) -> Data:
    """Open FILES. With `warn=False`, the caller reports `missing` and `broken` itself."""
    if args.split is not None:
        if len(args.files) > 1:
            raise ValueError("--split takes one TFDS folder.")
        folder = Folder(locate(args.files[0], args.storage_options))
        shards, spans, counts = folder.select(args.split)
        by_name = {shard.name: n for shard, n in zip(shards, counts or (), strict=True)}
        return Data(shards, spans, [folder], by_name)
    whole, is_remote = Data(), any("://" in file for file in args.files)
    for part in each_file(lambda file: _open(file, args), args.files, is_remote):
        whole.shards += part.shards
        whole.folders += part.folders
        whole.counts |= part.counts
        whole.missing += part.missing
        whole.broken |= part.broken
    problems = list(map(str, whole.broken.values()))
    if whole.missing:
        missing = counted(len(whole.missing), "missing shard")
        problems.append(f"dataset_info.json lists {missing}, such as {whole.missing[0]}.")
    for problem in problems if warn else ():
        warnings.warn(problem, stacklevel=1)
    return whole


def _open(file: str, args: Namespace) -> Data:
    location = locate(file, args.storage_options)
    try:
        shards = resolve(file, args.storage_options)
    except FileNotFoundError as error:
        if not file or (location.children() is None and not _is_version(location)):
            raise
        try:
            folder = Folder(location)
        except FileNotFoundError:
            raise error from None
        shards = []
        with suppress(FileNotFoundError):
            shards = shards_at(folder.location)
        return _with_listed_shards(folder, shards)
    if shards[0].name == location.name or not _is_version(location):
        return Data(shards)
    try:
        return _with_listed_shards(Folder(location), shards)
    except TFRecordError as error:
        # Hugging Face's `datasets` writes a dataset_info.json too, but no features.json.
        is_tfds = (location / "features.json").open()
        return Data(shards, broken={location.name: error} if is_tfds else {})


def _is_version(location: Location) -> bool:
    with suppress(OSError):  # A store may refuse the stat.
        return "*" not in location.name and is_version(location)
    return False


def _with_listed_shards(folder: Folder, found: list[Source]) -> Data:
    """Combine the shards found in a TFDS folder with those that its metadata lists."""
    shards, listed = {shard.name: shard for shard in found}, folder.shards()
    others = [location for location, _ in listed if location.name not in shards]
    shards |= {shard.name: shard for shard in open_each(others) if shard}
    return Data(
        [shards[name] for name in sorted(shards)],
        folders=[folder],
        counts={location.name: count for location, count in listed},
        missing=[location.name for location in others if location.name not in shards],
    )


def read(
    data: Data, args: Namespace, count: int, first: int = 0
) -> Iterator[tuple[Source, Records]]:
    """Yield up to `count` verified records from `dataset[first]` on, in blocks of one shard."""
    to_skip = first
    for number, start, stop in data.selection.spans:
        if stop is not None and to_skip >= stop - start:
            to_skip -= stop - start
            continue
        scanner = _scanner_at(data.shards[number], start + to_skip, args)
        to_skip -= max(0, scanner.number - start)
        while left := count if stop is None else min(count, stop - scanner.number):
            if not (records := scanner.take(min(left, 1024), 1 << 24)):
                break
            records.verify()
            count -= len(records)
            first = 0
            yield data.shards[number], records
        if not count:
            return
    if first:
        raise ValueError(f"There is no record {first:,}: the files have {first - to_skip:,}.")


def _scanner_at(shard: Source, record: int, args: Namespace) -> Scanner:
    """Return a scanner at a record, or at the shard's end. Seeks by an index if one exists."""
    limit = args.max_record_bytes
    if record and (indexes := Indexer([shard], limit).find()):
        record = min(record, indexes[0].header.records)
        return Scanner(shard, limit, number=record, offset=int(indexes[0].offsets(record, 1)[0]))
    scanner = Scanner(shard, limit)
    while scanner.number < record and len(scanner.skip(record - scanner.number)):
        pass
    return scanner
