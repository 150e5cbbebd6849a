"""The cache folder, and how files get into a folder that other processes share."""

import hashlib
import os
import platform
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock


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


def _entry_name(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()[:32]


def entries(identity: str) -> Iterator[Path]:
    """Yield the folders that may hold what is cached about a file."""
    yield root() / _entry_name(identity)
    if _is_private(spare := _spare_root()):
        yield spare / _entry_name(identity)


def writable_entry(identity: str) -> Path:
    """Return a folder to cache things about a file in, under the temporary folder if need be."""
    folder = root() / _entry_name(identity)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    except OSError as error:
        problem = f"The cache {root()} is not writable ({error.strerror})"
    spare = _spare_root()
    spare.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(spare):
        raise PermissionError(f"{problem}. Set TORCHREC_IO_CACHE to a writable folder.")
    warnings.warn(f"{problem}, so {spare} is used. TORCHREC_IO_CACHE sets another.", stacklevel=1)
    (spare / folder.name).mkdir(exist_ok=True)
    return spare / folder.name


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other builders out of a cache entry. The lock dies with its holder.

    It only saves work: `replacing` is safe on a file system that has no locks.
    """
    with ExitStack() as stack:
        with suppress(NotImplementedError):
            stack.enter_context(FileLock(folder / "lock"))
            # What a killed builder left half-written may be large.
            for leftover in folder.glob(f".{_host()}-*.partial"):
                leftover.unlink(missing_ok=True)
        yield


def _host() -> str:
    # Some cluster file systems lock only within a node, so each node clears its own leftovers.
    return _entry_name(platform.node())[:8]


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
