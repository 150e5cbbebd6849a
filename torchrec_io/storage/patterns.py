"""From what the user wrote as `files` to a list of shards."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from os import PathLike
from typing import NamedTuple, TypeAlias

from ..errors import CorruptRecordError
from .files import Location, Source, StorageOptions, StrPath
from .locate import locate
from .threads import each_file

Files: TypeAlias = StrPath | Iterable[StrPath]

# Only the name decides, never the content, so a damaged shard is not mistaken for a sidecar.
_SIDECAR = re.compile(
    r"\..*|_(SUCCESS|started_.*|committed_.*)|.*_\$folder\$|README|LICEN[CS]E|NOTICE|Thumbs\.db"
    r"|.*\.(jsonl?|idx|index|tfindex|spec|txt|md|pbtxt|[ct]sv|ya?ml|log|py|lock|crc|md5|sha256)",
    re.IGNORECASE | re.DOTALL,
)
_WILDCARD = re.compile(r"[*?[]")
_SHARD_COUNT = re.compile(r"(.*)@(\d+)(\..*)?")
_SHARD_NAME = re.compile(r"(.*)-(\d{5,})-of-(\d{5,})([^/\\]*)")


class Span(NamedTuple):
    """Records `start` to `stop` of a shard, where None is the end."""

    shard: int
    start: int = 0
    stop: int | None = None


class Selection(NamedTuple):
    """The records that make up a dataset."""

    shards: list[Source]
    spans: list[Span]
    counts: list[int] | None = None
    """The records in each shard, where metadata says."""

    @classmethod
    def of(cls, files: "Files | Selection", storage_options: StorageOptions) -> "Selection":
        if isinstance(files, Selection):
            return files
        shards = resolve(files, storage_options)
        return cls(shards, [Span(number) for number in range(len(shards))])

    def bounded(self, counts: list[int]) -> list[tuple[int, int, int]]:
        """Return the spans with their ends filled in."""
        return [(n, start, counts[n] if stop is None else stop) for n, start, stop in self.spans]

    def miscount(self, shard: int, found: int | str) -> CorruptRecordError:
        assert self.counts is not None
        return CorruptRecordError(
            f"{self.shards[shard].name} has {found} records, but shardLengths in dataset_info.json "
            f"says {self.counts[shard]}. Restore the shard, or read the files without from_tfds."
        )


def shard_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05d}-of-{count:05d}"


def resolve(files: Files, storage_options: StorageOptions = None) -> list[Source]:
    """Open every file that `files` names. A list keeps its order, and a pattern is sorted."""
    items = [files] if isinstance(files, str | bytes | PathLike) else list(files)
    if isinstance(files, set | frozenset):  # Its order would differ from rank to rank.
        items.sort(key=str)
    if not items:
        raise FileNotFoundError("The list of files is empty.")
    if "" in items:
        raise FileNotFoundError('A path is empty. Use "." for the current folder.')
    locations = [locate(item, storage_options) for item in items]
    found = each_file(_expand, locations, any(location.is_remote for location in locations))
    return [source for sources in found for source in sources]


def open_all(locations: list[Location], whole: str) -> list[Source]:
    """Open files that must all exist. `whole` names the set that they make up."""
    sources = _open(locations)
    missing = [at.name for at, source in zip(locations, sources, strict=True) if source is None]
    if missing:
        raise FileNotFoundError(
            f"{whole} has {len(locations)} shards, of which {len(missing)} "
            f"{'is' if len(missing) == 1 else 'are'} missing: {_some(missing)}."
        )
    return [source for source in sources if source]


def _open(locations: list[Location]) -> list[Source | None]:
    return each_file(lambda at: at.open(), locations, any(at.is_remote for at in locations))


def _expand(location: Location) -> list[Source]:
    # A name that exists is taken literally, so brackets in it need no escaping.
    if source := location.open():
        return [source]
    matches = location.children()
    if matches is None and (counted := _SHARD_COUNT.fullmatch(location.basename)):
        prefix, count, suffix = counted[1], int(counted[2]), counted[3] or ""
        if 0 < count < 10**6:
            names = [shard_name(prefix, i, count) + suffix for i in range(count)]
            return open_all([location.parent / name for name in names], location.name)
    if matches is None:
        by_name = {match.name: match for match in _glob(location)}
        matches = [by_name[name] for name in sorted(by_name)]
    wanted = [match for match in matches if not _SIDECAR.fullmatch(match.basename)]
    sources = [source for source in _open(wanted) if source]
    if not sources:
        others = _some([match.name for match in matches])
        raise FileNotFoundError(
            f"No TFRecord file matches {location.name}."
            + (f" It has only folders, hidden files and sidecars: {others}." if others else "")
        )
    _warn_of_gaps(sources)
    return sources


def _glob(pattern: Location) -> Iterator[Location]:
    if not _WILDCARD.search(pattern.name) or pattern.parent.name == pattern.name:
        return
    name, parent = pattern.basename, pattern.parent
    listing = parent.children()
    folders = (
        [(parent, listing)]
        if listing is not None
        else [(folder, folder.children()) for folder in _glob(parent)]
    )
    for folder, children in folders:
        if children is None:
            continue
        if name == "**":
            yield folder
            yield from _descendants(children)
        elif not name:
            yield from children
        else:
            for child in children:
                visible = name.startswith(".") or not child.basename.startswith(".")
                if visible and (child.basename == name or fnmatchcase(child.basename, name)):
                    yield child


def _descendants(children: list[Location]) -> Iterator[Location]:
    for child in children:
        # A link to a folder could lead in a circle, or to the same files again.
        if not child.basename.startswith(".") and not child.is_linked_folder():
            yield child
            yield from _descendants(child.children() or [])


def _warn_of_gaps(sources: list[Source]) -> None:
    sets: dict[tuple[str, str], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for source in sources:
        if match := _SHARD_NAME.fullmatch(source.name):
            sets[match[1], match[4]][int(match[3])].add(int(match[2]))
    for (prefix, suffix), by_count in sets.items():
        if len(by_count) > 1:
            warnings.warn(
                f"{prefix}-* holds sets of {' and of '.join(map(str, by_count))} shards. If one "
                "is left over from an earlier run, its records are read too.",
                stacklevel=1,
            )
        for count, present in by_count.items():
            if len(present) < count:  # Some writers count from 1.
                first = min(set(range(len(present) + 1)) - present)
                warnings.warn(
                    f"Only {len(present)} of {count} shards were found; the first one missing is "
                    f"{shard_name(prefix, first, count)}{suffix}.",
                    stacklevel=1,
                )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3] + ["..."] * (len(names) > 3))
