"""Best-effort locks between processes. Their users carry on where a file system has none.

They are kernel locks, which die with their holder. A lock that is a file's existence would not.
"""

import errno
import math
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import warn
from ..threads import pause

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

_QUIET_SECONDS = 10

_descriptors: set[int] = set()


def _close_inherited() -> None:
    """Close lock descriptors in a forked child, which would keep them locked if its parent died."""
    while _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def holding(
    path: Path,
    timeout: float | None = math.inf,
    span: tuple[int, int] | None = None,
    work: str = "filling the cache",
) -> Iterator[bool]:
    """Lock a file or folder against other processes and threads, and yield whether that succeeded.

    `span` is the start and stop of a byte range to lock instead. The file must then exist. A
    `timeout` of None waits in the kernel, so even if the work is stopped or Python is exiting. Any
    other wait that lasts gives a warning, which names the holder's `work`.
    """
    descriptor = None
    if fcntl is not None and (span is None or sys.platform == "linux"):
        with suppress(OSError):
            flags = os.O_RDWR if span else os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT
            descriptor = os.open(path, flags, 0o666)
    if descriptor is None:
        yield False
        return
    try:
        _descriptors.add(descriptor)
        yield _acquire(descriptor, span, timeout, f"{work} and has locked {path}")
    finally:
        with suppress(OSError):  # Closing is not enough if a fork came before `add`.
            _set(descriptor, span, is_locked=False)
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _set(descriptor: int, span: tuple[int, int] | None, is_locked: bool) -> None:
    if span is None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)
    elif sys.platform == "linux":
        # Unlike `lockf`'s, this lock is not lost when another thread closes the same file.
        kind, (start, stop) = fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK, span
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, stop - start, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


def _acquire(
    descriptor: int, span: tuple[int, int] | None, timeout: float | None, holder: str
) -> bool:
    if timeout is None:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            return True
        return False
    wait, waited = 0.0005, 0.0
    while waited < timeout:  # The holder may be stopped, or in a debugger.
        try:
            _set(descriptor, span, is_locked=True)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return False  # Cluster file systems have many ways to say that they have no locks.
        pause(wait)
        if waited < _QUIET_SECONDS <= waited + wait:
            warn(
                f"Waiting for another process or thread that is {holder}. A large shard takes a "
                "while. If that process is suspended, resume it or end it."
            )
        waited, wait = waited + wait, min(2 * wait, 0.02)
    return False
