"""Finding or building a valid index for each of a dataset's shards."""

import errno
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ...errors import CorruptRecordError, warn
from ...storage import cache, compression
from ...storage.cache import quota, with_retries
from ...storage.discovery.patterns import locate
from ...storage.files import LocalPath, Location, Source, StorageOptions, StrPath, open_each
from ...storage.progress import Report, with_progress
from ...storage.threads import each_file
from .format import (
    FOLDER,
    TEXT_SUFFIX,
    Index,
    by_name,
    digest,
    encode,
    from_text,
    headers_match,
    in_folder,
    open_index,
    raise_if_truncated,
    read_latest,
)
from .scan import scan
from .steps import build as steps
from .steps.format import StepIndex

IndexOption: TypeAlias = StrPath | Sequence[StrPath] | None

# At most this many bytes of indexes are checksummed when a dataset opens, so that the cost does not
# grow with ranks times records. In the rest, damage shows when a record is read: its header must
# match its entry.
_CHECKSUM_BUDGET = 1 << 30


class Indexer:
    """Finds or builds the indexes of a dataset's shards.

    It looks at `index=`, then beside the data, then in the cache, and builds only into the cache.
    """

    kind: type[Index] = Index

    def __init__(
        self,
        shards: list[Source],
        max_record_bytes: int,
        allow_damage: bool = False,
        index: IndexOption = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.shards = shards
        self.limit, self._allow_damage = max_record_bytes, allow_damage
        self._remote = any(shard.location.is_remote for shard in shards)
        self._budget = _CHECKSUM_BUDGET
        self.suspects: set[str] = set()  # Index files that a read failed on, so always checksummed.
        self._folder: Location | None = None
        self._given_files: list[Source] | None = None
        if index is None:
            return
        single = isinstance(index, str | PathLike)
        given = [locate(path, storage_options) for path in ([index] if single else index)]  # type: ignore[union-attr, arg-type]
        try:
            files = open_each(given)
        except PermissionError:
            # A bucket that may not be listed refuses a stat of a folder.
            if not (single and given[0].is_remote and open_index(in_folder(given[0], shards[0]))):
                raise
            self._folder = given[0]
            return
        if single and files[0] is None and given[0].children() is not None:
            self._folder = given[0]
            return
        if None in files:
            raise FileNotFoundError(f"The index {given[files.index(None)].name} does not exist.")
        if len(files) != len(shards):
            raise ValueError(
                f"index= lists {len(files)} files for {len(shards)} shards. Give one for each, in "
                "the same order, or a folder that build_index wrote."
            )
        self._given_files = [file for file in files if file]

    def for_kind(self, kind: type[Index], allow_damage: bool) -> "Indexer":
        """Return an indexer of step or length indexes. It shares the folder, but no given files."""
        indexer = Indexer(self.shards, self.limit, allow_damage)
        indexer.kind, indexer._folder = kind, self._folder
        if kind is not StepIndex:  # Nothing else would show damage to a length.
            indexer._budget = sys.maxsize
        return indexer

    def find(self, *, cached: bool = True) -> list[Index] | None:
        """Return every shard's index if all exist already. Never scans a shard."""
        if not (first := self._find(0, cached)):  # That alone usually shows that there are none.
            return None
        rest = each_file(lambda n: self._find(n, cached), range(1, len(self.shards)), self._remote)
        return None if None in rest else [first, *filter(None, rest)]

    def ensure(self) -> list[Index]:
        """Return every shard's index, building those that are missing, stale or damaged."""
        found = each_file(lambda n: self._find(n, True), range(len(self.shards)), self._remote)
        missing = [shard for shard, index in zip(self.shards, found, strict=True) if not index]
        built = iter(with_progress("Indexing", missing, lambda n, r: self._build(missing[n], r)))
        return [index or next(built) for index in found]

    def _find(self, number: int, cached: bool) -> Index | None:
        shard = self.shards[number]
        if self._given_files:
            return self._open_given(shard, self._given_files[number])
        for location in self._candidates(shard):
            if index := open_index(location, self.kind):
                if index.is_valid_for(shard) and self._is_usable(index):
                    return index
                raise_if_truncated(shard, index)
                if not (cached and self._find_cached(shard)):
                    self._warn_outdated(index)
        folder = self._folder
        if folder and self.kind is Index and (text := by_name(shard, TEXT_SUFFIX, folder).open()):
            return self._open_given(shard, text)
        return self._find_cached(shard) if cached else None

    def _candidates(self, shard: Source) -> list[Location]:
        """Return the locations where a prebuilt index may be, in search order."""
        folder, suffix = self._folder, self.kind.suffix
        if folder is None:
            return [by_name(shard, suffix)]
        named = [by_name(shard, suffix, each) for each in (folder, folder / FOLDER, None)]
        return [in_folder(folder, shard, self.kind), *named]

    def _warn_outdated(self, index: Index) -> None:
        again = "build_index again" + {Index: "", StepIndex: ", with steps=True"}.get(
            self.kind, ", with lengths="
        )
        problem = "is out of date or damaged, so it is not used"
        warn(f"The index {index.file.name} {problem}. Run {again}.")

    def _is_usable(self, index: Index) -> bool:
        if index.header.damaged and not self._allow_damage:
            return False
        if index.file.location.is_remote:  # `ensure_local` checks it on download.
            return True
        self._budget -= index.file.size
        return (self._budget < 0 and index.file.name not in self.suspects) or index.is_intact()

    def _find_cached(self, shard: Source, name: str = "") -> Index | None:
        """Return the cached index of this version of a shard. `name` is for a converted one."""
        for folder in cache.entries(shard.identity):
            index = _open_cached(folder / (name or self.kind.suffix), self.kind)
            if index and index.is_current(shard):
                with suppress(OSError, CorruptRecordError):  # It was just deleted or replaced.
                    if self._is_usable(index):
                        cache.touch(folder)
                        return index
        return None

    def ensure_local(self) -> list[Index]:
        """Like `ensure`, but as local files: any others are copied into the cache."""
        pairs = list(zip(self.shards, self.ensure(), strict=True))
        return each_file(lambda pair: self._local(*pair), pairs, self._remote)

    def _local(self, shard: Source, index: Index) -> Index:
        return self._build(shard, lambda _: None, index) if index.belongs_in_cache(shard) else index

    def _build(self, shard: Source, report: Report, original: Index | None = None) -> Index:
        """Put a shard's index into the cache: a copy of `original` if that is fit, or a new one."""
        with cache.locked_entry(shard.identity, shard.name) as folder:
            if index := self._find_cached(shard):  # Another rank built it while this one waited.
                return index
            content = original.content_for(shard) if original else None
            if original and self.kind is not Index and not content:
                self._warn_outdated(original)
            content = content or self._scan(shard, report)
            return _store(folder / self.kind.suffix, content, self.kind)

    def content(self, shard: Source, report: Report) -> bytes:
        """Return a shard's index file from the cache, or else from a scan that is not cached."""
        if index := self._find_cached(shard):
            with suppress(OSError, CorruptRecordError):
                if content := index.content_for(shard):
                    return content
        return self._scan(shard, report)

    def _scan(self, shard: Source, report: Report) -> bytes:
        build = steps.build if self.kind is StepIndex else getattr(self.kind, "build", scan)
        return build(shard, self.limit, self._allow_damage, report)

    def _open_given(self, shard: Source, file: Source) -> Index:
        """Open an index, native or text, that `index=` names. Raises if it does not fit."""
        index = Index.open(file)
        if index is None:
            key = read_latest(file, lambda f: f"{f.identity} {f.version} {f.fingerprint}")
            name = f"text-{digest(key)}"
            if index := self._find_cached(shard, name):
                return index
            offsets = from_text(file)
            size, count = int(offsets[-1]), len(offsets) - 1
            if size == shard.size and headers_match(shard, lambda i: offsets[i : i + 2], count):
                folder = cache.writable_entry(shard.identity)
                return _store(folder / name, encode(shard, offsets, 0), Index)
        elif index.is_valid_for(shard) and self._is_usable(index):
            return index
        else:
            size = index.header.file_size
        if compression.detect(shard.head):
            problem = "the shard is compressed"
        elif size != shard.size:
            problem = f"it covers {size:,} bytes, but the shard has {shard.size:,}"
        else:
            problem = "the records are not where it says"
        raise CorruptRecordError(
            f"The index {file.name} does not fit {shard.name}: {problem}. Check that the lists "
            "are in the same order and the shard is whole, or leave out index=."
        )


def _open_cached(path: Path, kind: type[Index]) -> Index | None:
    index = open_index(LocalPath(str(path)), kind)
    return replace(index, entry=path.parent) if index else None


def _store(path: Path, content: bytes, kind: type[Index]) -> Index:
    """Write an index into the cache, or else into the fallback cache, and open it."""

    def write(folder: Path) -> Index:
        cache.restore(folder)
        with cache.replacing(folder / path.name) as file:
            quota.reserve(file, folder, len(content), quota.Kind.INDEX, quota.Tenant())
            file.write(content)
        if index := _open_cached(folder / path.name, kind):
            return index
        raise FileNotFoundError(errno.ENOENT, "it was removed or damaged as soon as it was written")

    try:
        return with_retries(lambda: write(path.parent))
    except OSError as error:
        with suppress(OSError):  # The temporary folder may be on a disk that is not full.
            return write(cache.fallback_entry(path.parent, error))
        raise OSError(
            error.errno,
            f"Cannot write an index into {path.parent}: {error.strerror}. Make room, or set "
            "TORCHREC_IO_CACHE to another folder.",
        ) from None
