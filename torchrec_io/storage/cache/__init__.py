"""The cache folder, and how files get into a folder that other processes share."""

import hashlib
import os
import platform
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from . import locks
from .retry import with_retries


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


def _spare_root() -> Path:
    user = os.getuid() if hasattr(os, "getuid") else "cache"  # On Windows, each has their own.
    return Path(tempfile.gettempdir(), f"torchrec_io-{user}")


def _is_private(path: Path) -> bool:
    """Anyone can create a name in the temporary folder, so trust only our own."""
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and (
        not hasattr(os, "getuid") or (found.st_uid == os.getuid() and not found.st_mode & 0o022)
    )


def digest(text: str) -> str:
    """Return 32 hex digits that stand for any text in a file's name."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def entries(identity: str) -> Iterator[Path]:
    """Yield the folders that may hold what is cached about a file."""
    yield root() / digest(identity)
    if _is_private(spare := _spare_root()):
        yield spare / digest(identity)


def writable_entry(identity: str) -> Path:
    """Return a folder to cache things about a file in, under the temporary folder if need be."""
    folder = root() / digest(identity)

    def probe() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    try:
        with_retries(probe, backoff=0)  # No waiting: these errors may also be permanent.
    except OSError as error:
        return spare_entry(folder, error)
    return folder


def spare_entry(folder: Path, error: OSError) -> Path:
    """Return what stands in for an entry that cannot be written, as `error` shows."""
    problem, spare = f"The cache {root()} is not writable ({error.strerror})", _spare_root()
    spare.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(spare):
        raise PermissionError(f"{problem}. Set TORCHREC_IO_CACHE to a writable folder.")
    warnings.warn(f"{problem}, so {spare} is used. TORCHREC_IO_CACHE sets another.", stacklevel=1)
    (spare / folder.name).mkdir(exist_ok=True)
    return spare / folder.name


def touch(folder: str | Path) -> None:
    """Note that an entry is in use. Its files' own times stand for their versions."""
    with suppress(OSError):
        os.utime(folder)


@contextmanager
def locked_entry(identity: str) -> Iterator[Path]:
    """Keep other builders out of a cache entry. The lock dies with its holder.

    It only saves work: `replacing` is safe on a file system that has no locks.
    """
    folder = writable_entry(identity)
    with locks.holding(folder / "lock") as is_held:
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
    """Write a file that appears under its name whole, or not at all."""
    partial = partial_path(path.parent)
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
