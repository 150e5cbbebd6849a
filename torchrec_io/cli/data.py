"""The data that a command reads: FILES or TFDS folders, as records of plain Python values."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import PIL.Image

from ..codec import messages
from ..codec.interface import Kind
from ..errors import TFRecordError, place, printable, warn
from ..features import contents, explain
from ..features.tfds import read_class_names, schema
from ..features.tfds.folder import Folder, is_version
from ..features.tfds.specs import MAX_INFLATED_BYTES
from ..records.reader import read_all
from ..records.records import Records
from ..storage.discovery.patterns import Selection, locate, resolve, shards_at
from ..storage.files import Location, Source, open_each
from ..storage.threads import each_file
from .command import counted

BARE = "the record"
"""The name of the only feature of a bare record, which holds the whole payload."""
Metadata = Folder | str | None
"""A TFDS folder's metadata, or why it cannot be used."""


class Feature(NamedTuple):
    kind: Kind | None = None
    values: Sequence[Any] = ()

    @property
    def blobs(self) -> Sequence[bytes]:
        """The values of a bytes list. Any other kind has none."""
        return self.values if self.kind is Kind.BYTES else ()

    def image_header(self) -> PIL.Image.Image | None:
        """Return the first value's header, if that value is an encoded image."""
        return contents.image_header(self.blobs[0]) if self.blobs else None


@dataclass
class Record:
    """A decoded record. A bare one is neither an Example nor a SequenceExample."""

    file: str
    number: int
    offset: int
    payload: bytes
    is_bare: bool
    features: dict[str, Feature]
    lists: dict[str, list[Feature]]

    @property
    def place(self) -> str:
        return place(self.file, self.number, self.offset)

    def get(self, name: str) -> Feature:
        """Return a feature, or an empty one if the record lacks it."""
        return self.features.get(name, Feature())

    @property
    def integers(self) -> dict[str, Sequence[int]]:
        return {name: f.values for name, f in self.features.items() if f.kind is Kind.INT64}


def decode(records: Records) -> Iterator[Record]:
    """Decode records one at a time. In a name, bytes that are not UTF-8 are escaped."""
    for i in range(len(records)):
        payload = records.payload(i)
        features, lists = {}, {}
        if is_bare := explain.is_foreign(payload):
            features[BARE] = Feature(Kind.BYTES, [payload])
        else:
            for (key, is_list), stored in sorted(explain.entries(payload).items()):
                name = key.decode(errors="backslashreplace")
                steps = [Feature(*messages.contents(message)) for message in stored]
                if is_list:
                    lists[name] = steps
                else:
                    features[name] = steps[0]
        yield Record(*records.origin(i), payload, is_bare, features, lists)


def label_text(name: str, value: Any, class_names: dict[str, list[str]]) -> str:
    """Format one value of the feature `name` as a short caption."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        names = class_names.get(name, [])
        return printable(names[value]) if 0 <= value < len(names) else str(value)
    string = value.decode(errors="surrogateescape")
    if not string.isprintable() and len(value) in (1, 2, 4, 8):  # A number, from tobytes().
        return str(int.from_bytes(value, "little", signed=True))
    return printable(string[:40])


class Data:
    """The records that FILES names, and what TFDS metadata says about them."""

    def __init__(self, selection: Selection, metadata: dict[str, Metadata]) -> None:
        self.selection, self.shards = selection, selection.shards
        self.folders = [found for found in metadata.values() if isinstance(found, Folder)]
        self.broken = {name: why for name, why in metadata.items() if isinstance(why, str)}
        self.counts = {at.name: count for each in self.folders for at, count in each.shards()}
        """Each shard's record count according to TFDS, by shard name."""
        present = self.counts if selection.counts else {shard.name for shard in self.shards}
        self.missing = [name for name in self.counts if name not in present]
        """The shards that TFDS lists, but that are not there. A split has all of its own."""

    def records(self, args: Namespace) -> Iterator[Record]:
        """Yield the records that `--count` and `--at` ask for."""
        for block in read_all(self.selection, args.count, args.max_record_bytes, args.at):
            yield from decode(block)

    def describe(self) -> tuple[schema.Description, dict[str, list[str]]]:
        """Return the schema and the class names, if there is exactly one TFDS folder."""
        if len(self.folders) == 1:
            try:
                found = schema.read(self.folders[0], self.selection, MAX_INFLATED_BYTES)
                return found, read_class_names(self.folders[0], found, found.label_files)
            except TFRecordError as error:  # The records can still be read without a schema.
                warn(str(error))
        return schema.Description(), {}


def open_data(args: Namespace, is_quiet: bool = False) -> Data:
    """Open FILES. If it `is_quiet`, the caller reports `missing` and `broken` itself."""
    if args.split is not None:
        if len(args.files) > 1:
            raise ValueError("--split takes one TFDS folder.")
        folder = Folder(locate(args.files[0], args.storage_options))
        return Data(folder.select(args.split), {folder.location.name: folder})
    is_remote = any("://" in file for file in args.files)
    parts = each_file(lambda file: _open(file, args), args.files, is_remote)
    selection = Selection.whole([shard for _, shards, _ in parts for shard in shards])
    whole = Data(selection, {name: metadata for name, _, metadata in parts})
    problems = list(whole.broken.values())
    if whole.missing:
        missing = counted(len(whole.missing), "missing shard")
        problems.append(f"dataset_info.json lists {missing}, such as {whole.missing[0]}.")
    for problem in () if is_quiet else problems:
        warn(problem)
    return whole


def _open(file: str, args: Namespace) -> tuple[str, list[Source], Metadata]:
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
        return location.name, _with_listed_shards(folder, shards), folder
    if shards[0].name == location.name or not _is_version(location):
        return location.name, shards, None
    try:
        return location.name, _with_listed_shards(folder := Folder(location), shards), folder
    except TFRecordError as error:
        # Hugging Face's `datasets` writes a dataset_info.json too, but no features.json.
        return location.name, shards, str(error) if (location / "features.json").open() else None


def _is_version(location: Location) -> bool:
    with suppress(OSError):  # A store may refuse the stat.
        return "*" not in location.name and is_version(location)
    return False


def _with_listed_shards(folder: Folder, found: list[Source]) -> list[Source]:
    """Combine the shards found in a TFDS folder with those that its metadata lists."""
    shards = {shard.name: shard for shard in found}
    others = [location for location, _ in folder.shards() if location.name not in shards]
    shards |= {shard.name: shard for shard in open_each(others) if shard}
    return [shards[name] for name in sorted(shards)]
