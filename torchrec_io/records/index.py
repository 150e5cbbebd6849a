"""Finding a shard's index, deciding whether it still holds, and building one that does."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from ..codec.interface import FOOTER, FRAMING, HEADER, Array
from ..codec.reference import payload_length
from ..errors import CorruptRecordError, place
from . import cache, compression, index_format
from .index_format import Index
from .patterns import Files, resolve
from .progress import Progress
from .scanner import MAX_RECORD_BYTES, Scanner
from .storage import (
    LocalPath,
    Location,
    Source,
    StorageOptions,
    StrPath,
    cpu_count,
    each_file,
    in_threads,
    locate,
)

IndexOption: TypeAlias = StrPath | Sequence[StrPath] | None
Report: TypeAlias = Callable[[int], object]
_R = TypeVar("_R")

FOLDER = ".torchrec_io"
_CACHED = "index"
_SPOT_CHECKS = 32
# Opening checksums at most this much of the indexes, so that its cost does not grow with ranks
# times records. Past it, damage shows when a record is read: its header must match its entry.
_CHECKSUM_BUDGET = 1 << 30


def build_index(
    files: Files,
    *,
    directory: StrPath | None = None,
    format: Literal["native", "dali"] = "native",
    max_record_bytes: int = MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> list[str]:
    """Index files ahead of time, so that datasets open at once, wherever the data is copied.

    Args:
        files: A path, folder, glob, `name@N` or URL, or a list of these.
        directory: Where the indexes go; pass it to a dataset as `index=`. By default they go into
            a `.torchrec_io` folder beside each file, where datasets look by themselves.
        format: "dali" writes text indexes, for DALI and the `tfrecord` package.
        max_record_bytes: A larger record is an error.
        storage_options: Passed to fsspec.

    Returns:
        The path of each file's index.

    Example:
        >>> tio.build_index("train.tfrecord")
        ['.torchrec_io/train.tfrecord.index']
    """
    if format not in ("native", "dali"):
        raise ValueError(f'format must be "native" or "dali", not {format!r}.')
    shards = resolve(files, storage_options)
    folder = None if directory is None else locate(directory, storage_options)

    def target(shard: Source) -> Location:
        if format == "dali":
            return (folder or shard.location.parent / FOLDER) / f"{_stem(shard)}.idx"
        return _in_folder(folder, shard) if folder else _beside(shard)

    def build(number: int, report: Report) -> str:
        shard, location = shards[number], target(shards[number])
        with cache.locked(cache.writable_entry(shard.identity)):
            if format == "dali":
                content = index_format.to_text(_scan(shard, max_record_bytes, False, report)[0])
            elif (old := _open(location)) and _is_current(old, shard) and old.is_intact():
                return location.name
            else:
                content = _encode(shard, *_scan(shard, max_record_bytes, False, report))
            try:
                location.write(content)
            except OSError as error:
                raise type(error)(
                    f"Cannot write {location.name}: {error.strerror or error}. Choose another "
                    "folder with directory=, or let a dataset keep its index in the cache."
                ) from None
        return location.name

    if format == "dali":
        owners: dict[str, Source] = {}
        for shard in shards:
            if compression.detect(shard.head):
                raise ValueError(f"{shard.name} is compressed, so DALI's index cannot describe it.")
            if (other := owners.setdefault(target(shard).name, shard)).name != shard.name:
                raise ValueError(f"{other.name} and {shard.name} would share {target(shard).name}.")
    return with_progress("Indexing", shards, build)


class Indexer:
    """Finds or builds the indexes of a dataset's shards.

    It looks at `index=`, then beside the data, then in the cache, and builds only into the cache.
    """

    def __init__(
        self,
        shards: list[Source],
        index: IndexOption,
        max_record_bytes: int,
        storage_options: StorageOptions,
        *,
        allow_damage: bool = False,
    ) -> None:
        self.shards = shards
        self._limit, self._allow_damage = max_record_bytes, allow_damage
        self._remote = any(shard.location.is_remote for shard in shards)
        self._budget = _CHECKSUM_BUDGET
        self._folder: Location | None = None
        self._texts: list[Source] | None = None
        if index is None:
            return
        single = isinstance(index, str | PathLike)
        given = [locate(path, storage_options) for path in ([index] if single else index)]  # type: ignore[union-attr, arg-type]
        files = each_file(lambda location: location.open(), given, self._remote)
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
        self._texts = [file for file in files if file]

    def find(self, *, cached: bool = True) -> list[Index] | None:
        """Return every shard's index if all exist already. Never scans a shard."""
        found: list[Index] = []
        # The first shard alone usually shows that there are none.
        for numbers in (range(1), range(1, len(self.shards))):
            batch = each_file(lambda n: self._find(n, cached), numbers, self._remote)
            if None in batch:
                return None
            found += filter(None, batch)
        return found

    def ensure(self) -> list[Index]:
        """Return every shard's index, building those that are missing, stale or damaged."""
        found = each_file(lambda n: self._find(n, True), range(len(self.shards)), self._remote)
        missing = [shard for shard, index in zip(self.shards, found, strict=True) if not index]
        built = iter(with_progress("Indexing", missing, lambda n, r: self._build(missing[n], r)))
        return [index or next(built) for index in found]

    def _find(self, number: int, cached: bool) -> Index | None:
        shard = self.shards[number]
        if self._texts:
            return self._given(shard, self._texts[number])
        places = [_beside(shard)]
        if folder := self._folder:
            places[:0] = [_in_folder(folder, shard), _beside(shard, folder)]
            places.insert(2, _beside(shard, folder / FOLDER))
        for location in places:
            if index := _open(location):
                if _describes(index, shard) and self._is_usable(index):
                    return index
                _refuse_if_cut(index, shard)
                if not (cached and self._cached(shard)):
                    warnings.warn(
                        f"The index {location.name} is out of date or damaged, so it is not "
                        "used. Run build_index again.",
                        stacklevel=1,
                    )
        if folder and (text := (folder / f"{_stem(shard)}.idx").open()):
            return self._given(shard, text)
        return self._cached(shard) if cached else None

    def _is_usable(self, index: Index) -> bool:
        if index.header.damaged and not self._allow_damage:
            return False
        if index.file.location.is_remote:  # It is checked if it is downloaded.
            return True
        self._budget -= index.file.size
        return self._budget < 0 or index.is_intact()

    def _cached(self, shard: Source) -> Index | None:
        for folder in cache.entries(shard.identity):
            index = _open(LocalPath(str(folder / _CACHED)))
            if index and _is_current(index, shard) and self._is_usable(index):
                return index
        return None

    def _build(self, shard: Source, report: Report) -> Index:
        def scan() -> bytes:
            return _encode(shard, *_scan(shard, self._limit, self._allow_damage, report))

        return self._into_cache(shard, scan)

    def localise(self, shard: Source, index: Index) -> Index:
        """Return the same index as a local file."""
        if not index.file.location.is_remote:
            return index

        def download() -> bytes:
            if index.is_intact():
                offsets = index.offsets(0, index.header.records + 1)
                return index_format.encode(shard, offsets, index.header.first_crc)
            return _encode(shard, *_scan(shard, self._limit, False, lambda size: None))

        return self._into_cache(shard, download)

    def _into_cache(self, shard: Source, make: Callable[[], bytes]) -> Index:
        folder = cache.writable_entry(shard.identity)
        with cache.locked(folder):
            # Another rank may have built it while this one waited.
            return self._cached(shard) or _store(folder / _CACHED, make())

    def _given(self, shard: Source, file: Source) -> Index:
        """Take up an index that the user named. It is an error if it does not fit."""
        index = Index.open(file)
        if index is None:
            folder = cache.writable_entry(shard.identity)
            path = folder / f"text-{_digest(f'{file.identity} {file.version} {file.fingerprint}')}"
            index = _open(LocalPath(str(path)))
            if index and _is_current(index, shard) and self._is_usable(index):
                return index
            offsets = index_format.from_text(file)
            if offsets[-1] == shard.size and _headers_match(
                shard, lambda i: offsets[i : i + 2], len(offsets) - 1
            ):
                return _store(path, _encode(shard, offsets, 0))
            size = int(offsets[-1])
        elif _describes(index, shard) and self._is_usable(index):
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


def with_progress(action: str, shards: list[Source], work: Callable[[int, Report], _R]) -> list[_R]:
    """Run `work(number, report)` for each shard in threads, under a bar that counts their bytes."""
    if not shards:
        return []
    stopping = threading.Event()
    remote = any(shard.location.is_remote for shard in shards)
    with Progress(action, sum(shard.size for shard in shards)) as bar:

        def run(number: int) -> _R:
            left = shards[number].size

            def report(size: int) -> None:
                nonlocal left
                if stopping.is_set():  # Ctrl-C should not wait for the end of a large shard.
                    raise InterruptedError
                size = min(size, left)
                left -= size
                with Progress._lock:
                    bar.update(size)

            result = work(number, report)
            report(left)
            return result

        # Ranks that race start at different shards, and so share the work.
        rank = os.environ.get("RANK", "")
        first = int(rank) * 7919 % len(shards) if rank.isdecimal() else 0
        order = [*range(first, len(shards)), *range(first)]
        results = in_threads(run, order, 16 if remote else min(cpu_count(), 16), stopping.set)
    return [result for _, result in sorted(zip(order, results, strict=True))]


def _scan(shard: Source, limit: int, allow_damage: bool, report: Report) -> tuple[Array, int]:
    """Return a shard's offsets, and how many of its records are damaged stretches."""
    scanner = Scanner(shard, limit)
    offsets, damaged = [np.zeros(1, np.int64)], 0
    while True:
        before = scanner.offset
        try:
            ends = scanner.skip()
        except CorruptRecordError as error:
            if not allow_damage:
                raise
            scanner.recover(error)
            ends, damaged = np.array([scanner.offset], np.int64), damaged + 1
        if not len(ends):
            return np.concatenate(offsets), damaged
        offsets.append(ends)
        report(scanner.offset - before)


def _encode(shard: Source, offsets: Array, damaged: int) -> bytes:
    return index_format.encode(shard, offsets, _first_crc(shard, offsets[1:2]), damaged)


def _first_crc(shard: Source, first_end: Array) -> int:
    if not len(first_end) or first_end[0] < FRAMING or compression.detect(shard.head):
        return 0
    return int.from_bytes(shard.read(int(first_end[0]) - FOOTER, FOOTER), "little")


def _store(path: Path, content: bytes) -> Index:
    location = LocalPath(str(path))
    try:
        location.write(content)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write an index into {path.parent}: {error.strerror}. Make room, or set "
            "TORCHREC_IO_CACHE to another folder.",
        ) from None
    index = _open(location)
    if index is None:
        raise OSError(f"The index {path} was removed or damaged as soon as it was written.")
    return index


def _open(location: Location) -> Index | None:
    try:
        file = location.open()
        return Index.open(file) if file else None
    except OSError:  # A server may answer in any way for a file that it does not have.
        return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _stem(shard: Source) -> str:
    name = shard.location.basename
    return name if len(os.fsencode(name)) < 200 else f"{name[:40]}-{_digest(name)}"


def _beside(shard: Source, folder: Location | None = None) -> Location:
    return (folder or shard.location.parent / FOLDER) / f"{_stem(shard)}.index"


def _in_folder(folder: Location, shard: Source) -> Location:
    # Shards from several folders can have the same name.
    return folder / f"{_stem(shard)}.{shard.fingerprint:08x}.index"


def _has_same_ends(index: Index, shard: Source) -> bool:
    return index.header.file_size == shard.size and index.header.fingerprint == shard.fingerprint


def _is_current(index: Index, shard: Source) -> bool:
    return index.header.file_version == shard.version and _has_same_ends(index, shard)


def _describes(index: Index, shard: Source) -> bool:
    """Whether an index holds for this file, which may be a copy of the one that was indexed."""
    if not _has_same_ends(index, shard):
        return False
    # A compressed file ends with a checksum of all its content.
    if index.header.file_version == shard.version or compression.detect(shard.head):
        return True
    return _headers_match(shard, lambda i: index.offsets(i, 2), index.header.records)


def _headers_match(shard: Source, bounds: Callable[[int], Array], count: int) -> bool:
    """Compare a few records' headers with an index. Every read compares the rest."""
    if shard.location.is_remote:
        return True
    # Thousands of small shards should not take longer to check than to index.
    checks = min(count, _SPOT_CHECKS, 2 + shard.size // 4096)
    for number in range(checks):
        start, end = bounds((2 * number + 1) * count // (2 * checks)).tolist()
        if start < 0 or payload_length(shard.read(start, HEADER)) != end - start - FRAMING:
            return False
    return True


def refuse_if_cut(shard: Source) -> None:
    """Raise if the index beside a shard shows that it has lost its last records."""
    if index := _open(_beside(shard)):
        _refuse_if_cut(index, shard)


def _refuse_if_cut(index: Index, shard: Source) -> None:
    """A file cut between records is well-formed, so only an index can tell that some are lost."""
    header = index.header
    if shard.size >= header.file_size or not index.is_intact():
        return
    offsets = index.offsets(0, header.records + 1)
    kept = int(offsets.searchsorted(shard.size))
    if shard.size == 0 or (
        header.content_size == header.file_size
        and offsets[kept] == shard.size
        and _first_crc(shard, offsets[1:2]) == header.first_crc
    ):
        raise CorruptRecordError(
            f"{place(shard.name, kept, shard.size)}: the file ends here, but its index "
            f"{index.file.name} has {header.records:,} records. Restore the file or, if it was "
            "shortened on purpose, run build_index again."
        )
