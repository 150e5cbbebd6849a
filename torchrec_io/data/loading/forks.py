"""Holding a fork, or Python's exit, until the pool threads are between jobs.

A job may hold any lock, such as that of torch's generator or of an import, and a child that was
forked meanwhile would wait for it for ever. A thread that is inside torch when Python exits aborts
the process.
"""

import atexit
import os
import threading
import time
from collections import deque
from typing import Any

_PAUSE_SECONDS = 10

busy: dict[int, Any] = {}
"""Each pool thread's lock, by the thread's id. It holds that while it runs a job."""
_paused: dict[int, list[Any]] = {}  # The locks that were taken, by the thread that is forking.


def _pause() -> None:
    held = _paused[threading.get_ident()] = []
    if threading.get_ident() in busy:  # A job that forks may be what the others wait for.
        return
    deadline = time.monotonic() + _PAUSE_SECONDS
    locks = deque(busy.copy().values())
    while len(held) < len(locks) and (left := deadline - time.monotonic()) > 0:
        if locks[len(held)].acquire(timeout=min(left, 0.05) if held else left):
            held.append(locks[len(held)])
        else:  # That thread may be waiting for one that is paused. Begin again with it.
            locks.rotate(-len(held))
            while held:
                held.pop().release()


def _resume() -> None:
    for lock in _paused.pop(threading.get_ident(), []):
        lock.release()


atexit.register(_pause)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=busy.clear)
