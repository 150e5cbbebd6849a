"""Working on several files at once."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, NamedTuple, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

_this_thread = threading.local()


def in_threads(
    function: Callable[[_T], _R],
    items: Sequence[_T],
    threads: int,
    stop: Callable[[], None] = lambda: None,
) -> list[_R]:
    """Map `function` over `items`, leaving no thread behind. `stop` hurries any still running."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    over = threading.Event()
    callers = [*getattr(_this_thread, "callers", ()), over]
    pool = ThreadPoolExecutor(threads, initializer=partial(_work_for, callers))
    try:
        return list(pool.map(function, items))
    finally:
        over.set()
        stop()
        pool.shutdown(cancel_futures=True)


def _work_for(callers: list[threading.Event]) -> None:
    """Note the `in_threads` calls that wait for this thread. Each event is set when one ends."""
    _this_thread.callers = callers


def pause(seconds: float) -> None:
    """Sleep, unless nobody waits for this thread's result any more, as after a Ctrl-C."""
    while seconds > 0:
        is_exiting = getattr(threading, "_SHUTTING_DOWN", False)
        if is_exiting or any(over.is_set() for over in getattr(_this_thread, "callers", ())):
            raise InterruptedError
        time.sleep(min(seconds, 0.1))
        seconds -= 0.1


def each_file(function: Callable[[_T], _R], items: Sequence[_T], remote: bool) -> list[_R]:
    """Map a quick look at a file over many files, overlapping the waits if they are remote."""
    return in_threads(function, items, 32 if remote else 1)


def cpu_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Helpers(NamedTuple):
    """Threads that work may be left to."""

    submit: Callable[[Callable[[], None]], None]
    width: int
    """How many tasks they can run at once."""
    run_queued_task: Callable[[], bool] = lambda: False
    """Has the calling thread, which is one of them, run a task that is waiting, if one is."""


def _start_thread(task: Callable[[], None]) -> None:
    threading.Thread(target=task, name="torchrec_io request", daemon=True).start()


NO_HELPERS = Helpers(_start_thread, 0)
FOR_REQUESTS = Helpers(_start_thread, 16)
"""Requests mostly wait, so they do not take up a pool's threads."""


class Ahead(Generic[_R]):
    """Work that a helper does early, if it gets to it before the result is needed.

    Whoever needs it never waits for a helper to become free, so a pool's own threads may ask.
    """

    def __init__(self, work: Callable[[], _R], helpers: Helpers) -> None:
        self._work: Callable[[], _R] | None = work
        self._error: BaseException | None = None
        self._running, self._helpers = threading.Lock(), helpers
        if helpers.width:
            helpers.submit(lambda: self._run(wait=False))

    def _run(self, wait: bool) -> None:
        if not self._running.acquire(wait):
            return
        work, self._work = self._work, None
        try:
            if work is not None:
                self._result = work()
        except BaseException as error:
            self._error = error
        finally:
            self._running.release()

    def result(self) -> _R:
        while self._running.locked() and self._helpers.run_queued_task():
            pass
        self._run(wait=True)
        if self._error is not None:
            raise self._error
        return self._result
