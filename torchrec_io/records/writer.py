"""Writing payloads into shards, which appear only when all are complete.

They are then renamed into place, so that no reader sees a mix of old and new ones.
"""

import mmap
import os
import re
import shutil
import stat
import threading
import warnings
import weakref
import zlib
from contextlib import suppress
from io import FileIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from .. import codec
from ..errors import warn
from ..storage.cache import locks, partial_path
from ..storage.compression import WINDOW_BITS
from ..storage.discovery.naming import NUMBERING, shard_name
from ..storage.discovery.patterns import locate
from ..storage.files import LocalPath, StrPath
from ..storage.kinds import PLACEHOLDER

_BUFFER = 1 << 18

# The cached process id. `os.getpid()` for each record would be a fifth of a small one's cost.
_process = SimpleNamespace(pid=os.getpid())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_process, "pid", os.getpid()))


class ShardWriter:
    """Writes records into hidden partial files, and renames them to shards on `close`.

    Any thread may use a writer, but only in the process that made it. A forked copy never takes the
    lock, which it may have inherited held, and never touches the files. They are unbuffered for the
    same reason: a copy of a buffer would be flushed at exit.

    Attributes:
        count: The records written so far.
        paths: The shards, after `close`.
    """

    def __init__(self, path: StrPath, compression: str | None, shard_size: int | None) -> None:
        if compression and str(compression).upper() not in WINDOW_BITS:
            raise ValueError(f'compression must be None, "GZIP" or "ZLIB", not {compression!r}.')
        if shard_size is not None and (shard_size < 1 or shard_size % 1):
            raise ValueError(f"shard_size must be a whole number, at least 1, not {shard_size}.")
        location = locate(path)
        if not isinstance(location, LocalPath):
            raise ValueError(f"Cannot write to {location.name}: write locally, then upload.")
        if not location.basename:
            raise IsADirectoryError(f"{location.name} is a folder. Give the name of a file.")
        self.count = 0
        self.paths: list[Path] = []
        self._path = Path(location.path)
        self._folder = (self._path if shard_size else _target_of(self._path)).parent
        self._window_bits = WINDOW_BITS[compression.upper()] if compression else None
        self._shard_size = shard_size
        self._pid, self._lock = _process.pid, threading.RLock()
        self._process_error = (
            f"The writer for {self._path} works only in the process that made it. Return the "
            "samples to that process, or give each process a writer with a path of its own."
        )
        # Forked copies share this byte with their parent.
        self._was_used_in_fork = mmap.mmap(-1, 1)
        self._failure: BaseException | None = None
        self._partials: list[Path] = []
        self._framed, self._buffer = codec.active().framed, bytearray()
        self._compressor: Any = None
        self._finalizer = weakref.finalize(
            self, _warn_unclosed, self._path, self._partials, self._pid
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        self._begin_shard()

    def write(self, payload: bytes) -> None:
        if _process.pid != self._pid:
            self._refuse_other_process()
        record = self._framed(payload)
        with self._lock:
            if self._file.closed:
                self._raise_any_failure()
                raise ValueError("The writer is closed.")
            try:
                if self._shard_size and self.count == self._shard_size * len(self._partials):
                    self._end_shard()
                    self._begin_shard()
                self._buffer += record
                self.count += 1
                if len(self._buffer) >= _BUFFER:
                    self._flush()
            except BaseException as error:
                self.discard(error)  # Half a record may be written, so nothing can follow.
                raise

    def close(self) -> None:
        """Finish the last shard, and rename all partial files to their final names."""
        if _process.pid != self._pid:
            self._refuse_other_process()
        with self._lock:
            self._raise_any_failure()
            if self._file.closed:
                return
            count, paths = len(self._partials), [self._path]
            if self._shard_size is not None:
                paths = [Path(shard_name(str(self._path), i, count)) for i in range(count)]
            try:
                self._end_shard()
                _replace_all(self._partials, paths)
            except BaseException as error:
                self.discard(error)
                raise
            self.discard()
            self.paths += paths
        _warn_of_leftovers(self._path, paths)
        if self._was_used_in_fork[0]:
            warnings.warn(
                f"Another process's records were left out. {self._process_error}", stacklevel=3
            )

    def discard(self, failure: BaseException | None = None) -> None:
        """Delete the files that have not been renamed. Later calls raise any `failure`."""
        if _process.pid != self._pid:
            return
        with self._lock:
            self._failure = self._failure or failure
            self._finalizer.detach()
            with suppress(OSError):  # On a full disk, closing fails too.
                self._file.close()
            while self._partials:
                self._partials.pop().unlink(missing_ok=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError(self._process_error)

    def _refuse_other_process(self) -> NoReturn:
        self._was_used_in_fork[0] = 1  # `close` warns, since a pool may swallow the error.
        raise RuntimeError(self._process_error)

    def _raise_any_failure(self) -> None:
        if self._failure is not None:
            raise OSError(
                f"{self._path} was not written, because of an earlier failure: "
                f"{self._failure!r}. Start again with a new writer."
            ) from self._failure

    def _begin_shard(self) -> None:
        partial = partial_path(self._folder)
        self._file = FileIO(partial, "xb")
        self._partials.append(partial)
        if self._window_bits:
            self._compressor = zlib.compressobj(wbits=self._window_bits)

    def _flush(self, mode: int = zlib.Z_NO_FLUSH) -> None:
        data, self._buffer = self._buffer, bytearray()
        if self._compressor:
            data = self._compressor.compress(data) + self._compressor.flush(mode)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _end_shard(self) -> None:
        self._flush(zlib.Z_FINISH)
        os.fsync(self._file.fileno())
        self._file.close()


def _warn_unclosed(path: Path, partials: list[Path], pid: int) -> None:
    if partials and _process.pid == pid:
        warn(
            f"The writer for {path} was never closed, so the file was not created. Its unfinished "
            f"data is in {', '.join(map(str, partials))}. Use `with`, or call close()."
        )


def _target_of(path: Path) -> Path:
    """Return the file that writing to `path` replaces or creates, past any links."""
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        if not stat.S_ISREG(mode):
            raise OSError(f"{path} is a pipe or a device. Write to a regular file, and copy that.")
    return Path(os.path.realpath(path))


def _replace_all(partials: list[Path], paths: list[Path]) -> None:
    """Rename each partial file to its path. After an error, all paths are as they were.

    Keeps `partials` up to date with where those files are.
    """
    targets = list(map(_target_of, paths))
    if len(set(targets)) < len(targets):
        raise OSError(f"Some of {paths[0]} to {paths[-1].name} link to one file. Remove the links.")
    for i, (path, target) in enumerate(zip(paths, targets, strict=True)):
        if path.is_symlink():  # The link may lead to another disk, where no rename can go.
            source, partials[i] = partials[i], partial_path(target.parent)
            try:
                shutil.move(source, partials[i])
            finally:
                source.unlink(missing_ok=True)
        with suppress(OSError):
            shutil.copymode(target, partials[i])
    if len(targets) == 1:
        os.replace(partials[0], targets[0])
    else:
        with locks.holding(paths[0].parent, timeout=None):  # Against other writers' renames.
            _swap(partials, targets)


def _swap(partials: list[Path], targets: list[Path]) -> None:
    """Move all old shards aside, then rename the new ones into place. Rolls back on an error.

    Meanwhile the first shard is a placeholder that readers refuse, in case the process is killed.
    """
    placeholder = partial_path(targets[0].parent)
    old = {path: partial_path(path.parent).with_suffix(".old") for path in targets if path.exists()}
    renames = list(old.items())
    # The placeholder takes the first name as soon as that is free.
    renames.insert(1 if targets[0] in old else 0, (placeholder, targets[0]))
    renames += zip(partials[1:], targets[1:], strict=True)
    begun = []
    try:
        placeholder.write_bytes(PLACEHOLDER)
        for rename in renames:
            begun.append(rename)
            os.replace(*rename)
        os.replace(partials[0], targets[0])
    finally:
        if partials[0].exists():
            for source, destination in reversed(begun):
                if not source.exists():
                    os.replace(destination, source)
            placeholder.unlink(missing_ok=True)
        else:
            for aside in old.values():
                aside.unlink()


def _warn_of_leftovers(prefix: Path, paths: list[Path]) -> None:
    """Warn of an earlier run's shards that were not replaced."""
    # These are not deleted, since they may be this run's input.
    earlier = re.compile(f"{re.escape(prefix.name)}({NUMBERING.pattern})?")
    written = {path.name for path in paths}
    with suppress(OSError):
        names = sorted(set(filter(earlier.fullmatch, os.listdir(prefix.parent))) - written)
        if names := [name for name in names if (prefix.parent / name).is_file()]:
            which = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
            exact = f"{prefix}@{len(paths)}" if paths != [prefix] else prefix
            warnings.warn(
                f"{prefix.parent} still holds {which} from an earlier run, which the folder or a "
                f'glob would read too. Delete what is old, or read "{exact}".',
                stacklevel=4,
            )
