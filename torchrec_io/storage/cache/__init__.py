"""The cache folder: where it is, and how to use its entries while other processes change them.

An entry is the subfolder that holds what is cached about one shard. Any of its files may vanish,
as they do if the cache is cleared during a long job.
"""

import hashlib
import os
import platform
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from ...errors import CorruptRecordError, warn
from ..threads import pause
from . import locks

_T = TypeVar("_T")

# `mkdir` raises FileExistsError if a folder that it found is gone when it looks again.
_VANISHED = (FileNotFoundError, FileExistsError)


class CacheGone(Exception):
    """An index or an inflated copy cannot be read any more, and may have to be rebuilt."""


def root() -> Path:
    if chosen := os.environ.get("TORCHREC_IO_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "torchrec_io").absolute()


def _fallback_root() -> Path:
    """Return the user's cache in the temporary folder, for when `root()` is not writable."""
    user = os.getuid() if hasattr(os, "getuid") else "cache"  # On Windows, each has their own.
    return Path(tempfile.gettempdir(), f"torchrec_io-{user}")


def _is_private(path: Path) -> bool:
    """Whether a folder is ours alone. Anyone can create a name in the temporary folder."""
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and (
        not hasattr(os, "getuid") or (found.st_uid == os.getuid() and not found.st_mode & 0o022)
    )


def digest(text: str) -> str:
    """Return a hash of any text, as 32 hex digits for use in a file name."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def entries(identity: str) -> Iterator[Path]:
    """Yield the entries that may exist for a shard: the usual one, then the fallback."""
    yield root() / digest(identity)
    if _is_private(fallback := _fallback_root()):
        yield fallback / digest(identity)


def writable_entry(identity: str) -> Path:
    """Create and return a shard's entry, in the fallback cache if the usual one is not writable."""
    folder = root() / digest(identity)

    def probe() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    try:
        with_retries(probe, backoff=0)  # No waiting: these errors may also be permanent.
    except OSError as error:
        return fallback_entry(folder, error)
    return folder


def fallback_entry(folder: Path, error: OSError) -> Path:
    """Create and return the fallback for the entry `folder`, whose writing raised `error`."""
    problem, fallback = f"The cache {root()} is not writable ({error.strerror})", _fallback_root()
    fallback.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(fallback):
        raise PermissionError(f"{problem}. Set TORCHREC_IO_CACHE to a writable folder.")
    warn(f"{problem}, so {fallback} is used. TORCHREC_IO_CACHE sets another.")
    (fallback / folder.name).mkdir(exist_ok=True)
    return fallback / folder.name


def restore(folder: Path) -> None:
    """Create an entry again if it was cleared. The fallback cache stays closed to other users."""
    mode = 0o700 if folder.parent == _fallback_root() else 0o777
    folder.parent.mkdir(mode, parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)


def touch(folder: str | Path) -> None:
    """Mark an entry as recently used. Its files' mtimes are their versions, so they must stay."""
    with suppress(OSError):
        os.utime(folder)


class Usage:
    """The entries that a running job reads from, which it marks as used now and then."""

    def __init__(self, folders: Sequence[str | Path], period: float = 0) -> None:
        self._folders, self._due = folders, 0.0
        self._period = max(period, len(folders) / 500)  # So that it takes a 500th of the time.

    def mark(self) -> None:
        if (now := time.time()) >= self._due:
            self._due = now + self._period
            for folder in self._folders:
                touch(folder)


@contextmanager
def locked_entry(identity: str, name: str) -> Iterator[Path]:
    """Yield the writable entry of the shard `name`, locked against other builders.

    The lock dies with its holder. It only saves duplicate work: `replacing` is safe on a file
    system that has no locks.
    """
    folder = writable_entry(identity)
    with locks.holding(folder / "lock", work=f"indexing or inflating {name}") as is_held:
        if is_held:  # What a killed builder left half-written may be large.
            with suppress(OSError):
                for leftover in folder.glob(f".{_host()}-*.partial"):
                    leftover.unlink(missing_ok=True)
        yield folder


def _host() -> str:
    # Some cluster file systems lock only within a node, so each node clears its own leftovers.
    return digest(platform.node())[:8]


def partial_path(folder: Path) -> Path:
    """Return a new hidden name for a file that is not yet complete."""
    return folder / f".{_host()}-{os.urandom(8).hex()}.partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically: it appears under its name whole, or not at all."""
    partial = partial_path(path.parent)
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def with_retries(
    work: Callable[[], _T],
    errors: tuple[type[Exception], ...] = _VANISHED,
    *,
    retries: int = 12,
    backoff: float = 0.0005,
    refill: Callable[[bool], None] = lambda is_last: None,
) -> _T:
    """Return `work()`. After one of `errors`, back off, call `refill(is_last)` and try again.

    One retry is not enough, since an `rm -r` that is still running deletes the new files too.
    """
    for attempt in range(retries):
        with suppress(*errors):
            return work()
        pause(backoff * (2**attempt - 1))
        with suppress(*errors):
            refill(attempt == retries - 1)
    return work()


def healing(read: Callable[[], _T], refill: Callable[[bool], None]) -> _T:
    """Return `read()`, calling `refill(is_last)` to rebuild the cache after each `CacheGone`."""
    try:
        return with_retries(read, (CacheGone,), retries=8, backoff=0.001, refill=refill)
    except CacheGone as gone:
        raise CorruptRecordError(*gone.args) from None
