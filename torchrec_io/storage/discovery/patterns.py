"""Resolving the `files` argument to a list of shards."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ...errors import CorruptRecordError, warn
from .. import kinds
from ..files import LocalPath, Location, Source, StorageOptions, StrPath, open_each
from ..threads import each_file
from . import naming
from .naming import shard_name

Files: TypeAlias = StrPath | Iterable[StrPath]

_MAX_FOLDERS = 20  # The most subfolders to search for shards, only to warn of them.

_WILDCARD = re.compile(r"[*?[]")


def locate(path: StrPath, storage_options: StorageOptions = None) -> Location:
    """Return the location of a path or a URL."""
    text = os.fsdecode(path)
    if text.startswith("file://"):
        return LocalPath(text.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        from ..remote import RemotePath  # fsspec is slow to import.

        return RemotePath.parse(text, storage_options)
    return LocalPath(text)


class Span(NamedTuple):
    """Records `start` to `stop` of a shard. A `stop` of None is the shard's end."""

    shard: int
    start: int = 0
    stop: int | None = None


class Selection(NamedTuple):
    """The records that make up a dataset."""

    shards: list[Source]
    spans: list[Span]
    counts: list[int] | None = None
    """The number of records in each shard, if TFDS metadata gives it."""

    @classmethod
    def of(cls, files: "Files | Selection", storage_options: StorageOptions) -> "Selection":
        return files if isinstance(files, Selection) else cls.whole(resolve(files, storage_options))

    @classmethod
    def whole(cls, shards: list[Source]) -> "Selection":
        return cls(shards, [Span(number) for number in range(len(shards))])

    def closed_spans(self, counts: list[int]) -> list[tuple[int, int, int]]:
        """Return the spans, with each open `stop` replaced by its shard's record count."""
        return [(n, start, counts[n] if stop is None else stop) for n, start, stop in self.spans]

    def count_error(self, shard: int, found: int | str) -> CorruptRecordError:
        """Return the error for a shard whose record count differs from TFDS's metadata."""
        assert self.counts is not None
        return CorruptRecordError(
            f"{self.shards[shard].name} has {found} records, but shardLengths in dataset_info.json "
            f"says {self.counts[shard]}. Restore the shard, or read the files without from_tfds."
        )


def resolve(files: Files, storage_options: StorageOptions = None) -> list[Source]:
    """Open every file that `files` names. A list keeps its order, and a pattern is sorted."""
    items = [files] if isinstance(files, str | bytes | PathLike) else list(files)
    if isinstance(files, set | frozenset):  # A set's order would differ from rank to rank.
        items.sort(key=str)
    if not items:
        raise FileNotFoundError("The list of files is empty.")
    if "" in items:
        raise FileNotFoundError('A path is empty. Use "." for the current folder.')
    locations = [locate(item, storage_options) for item in items]
    found = each_file(shards_at, locations, any(location.is_remote for location in locations))
    return [source for sources in found for source in sources]


def open_all(locations: list[Location], whole: str) -> list[Source]:
    """Open files that must all exist. `whole` names the set that they make up."""
    sources = open_each(locations)
    missing = [at.name for at, source in zip(locations, sources, strict=True) if source is None]
    if missing:
        raise FileNotFoundError(
            f"{whole} has {len(locations)} shards, of which {len(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} missing: {_abbreviated(missing)}."
        )
    return [source for source in sources if source]


def shards_at(location: Location) -> list[Source]:
    """Open a file, or the shards that a folder, a glob or `name@N` stands for."""
    # A name that exists is taken literally, so brackets in it need no escaping.
    if source := location.open():
        return [source]
    matches = location.children()
    if matches is None and (counted := naming.COUNTED.fullmatch(location.basename)):
        prefix, count, suffix = counted[1], int(counted[2]), counted[3] or ""
        if 0 < count < 10**6:
            names = [shard_name(prefix, i, count) + suffix for i in range(count)]
            return open_all([location.parent / name for name in names], location.name)
    if matches is None:
        by_name = {match.name: match for match in _glob(location)}
        return _shards_among([by_name[name] for name in sorted(by_name)], location)
    if {match.basename for match in matches} >= kinds.TF_DATA_SAVE_NAMES:
        seems = kinds.TF_DATA_SAVE
        raise FileNotFoundError(f"{location.name} holds no TFRecord files; it seems to be {seems}.")
    return _shards_among(matches, location, is_folder=True)


def _shards_among(
    matches: list[Location], given: Location, is_folder: bool = False
) -> list[Source]:
    """Open the shards among the matches of the glob or folder `given`, without leftovers."""
    wanted = naming.without_copies(matches)
    opened = open_each(wanted)
    sources = [source for source in opened if source]
    folders = [at for at, source in zip(wanted, opened, strict=True) if not source]
    folders = [folder for folder in folders if not naming.is_tool_folder(folder)]
    partitions = [folder for folder in folders if naming.is_partition(folder.basename)]
    if is_folder and partitions and not sources:
        inside = list(_tree(given, partitions, []))[1:]
        sources = [source for source in open_each(naming.without_copies(inside)) if source]
        folders = [folder for folder in folders if folder not in partitions]
    everything = f'"{(given / "**").name}"'
    if not sources:
        problem = f"No TFRecord file matches {given.name}."
        if matches:
            others = _abbreviated([match.name for match in matches])
            problem += f" It has only folders, hidden files and sidecars: {others}."
        if folders:
            problem += f" To read what is in folders, use {everything}; or, for TFDS, from_tfds."
        raise FileNotFoundError(problem)
    if is_folder and (unread := next(filter(naming.has_shards, folders[:_MAX_FOLDERS]), None)):
        warn(
            f"{unread.name} is a folder, so its shards are not read. Use {everything} to read "
            f'them too, or "{(given / "*").name}" to leave them out.'
        )
    sources = naming.without_aliases(sources)
    naming.warn_of_copies(sources)
    naming.warn_of_gaps(sources)
    return sources


def _abbreviated(names: list[str]) -> str:
    return ", ".join([*names[:3], "..."] if len(names) > 3 else names)


def _glob(pattern: Location) -> Iterator[Location]:
    if not _WILDCARD.search(pattern.name) or pattern.parent.name == pattern.name:
        return
    name, parent = pattern.basename, pattern.parent
    folders = [(parent, listing := parent.children())]
    if listing is None:
        folders = [(folder, folder.children()) for folder in _glob(parent)]
    for folder, children in folders:
        if children is None:
            continue
        if name == "**":
            yield from _tree(folder, children, [])
        elif not name:
            yield from children
        else:
            for child in children:
                if child.basename == name or (
                    fnmatchcase(child.basename, name) and (name[0] in "._" or _is_visible(child))
                ):
                    yield child


def _is_visible(location: Location) -> bool:
    return not location.basename.startswith(".") and not naming.is_tool_folder(location)


def _tree(top: Location, children: list[Location] | None, entered: list[str]) -> Iterator[Location]:
    """Yield `top`, and all that is visible below it. `entered` has the real paths on the way."""
    if children is not None and isinstance(top, LocalPath):
        real = os.path.realpath(top.path)
        if os.path.islink(top.path) and any(Path(each).is_relative_to(real) for each in entered):
            return  # A link to a folder that the walk is already inside.
        entered = [*entered, real]
    yield top
    for child in filter(_is_visible, children or ()):
        yield from _tree(child, child.children(), entered)
