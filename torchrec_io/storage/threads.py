"""Running work on other threads, and stopping it when nobody waits for it any more."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


class StopFlag:
    """Says that some work's result is no longer wanted. Unlike an `Event`, it takes no lock."""

    is_set = False


class _ThisThread(threading.local):
    stop_flags: tuple[StopFlag, ...] = ()


_this_thread = _ThisThread()


def stop_on(*flags: StopFlag) -> None:
    """Have this thread's work be interrupted once any of these flags is set."""
    _this_thread.stop_flags = flags


def raise_if_stopped() -> None:
    """Interrupt work that nobody waits for, as after a Ctrl-C or the end of a loop."""
    for flag in _this_thread.stop_flags:
        if flag.is_set:
            raise InterruptedError


def pause(seconds: float) -> None:
    """Sleep before a retry, unless the work is stopped or Python is exiting."""
    while seconds > 0:
        raise_if_stopped()
        if getattr(threading, "_SHUTTING_DOWN", False):
            raise InterruptedError
        time.sleep(min(seconds, 0.1))
        seconds -= 0.1


def in_threads(function: Callable[[_T], _R], items: Sequence[_T], threads: int) -> list[_R]:
    """Map `function` over `items`, leaving no thread behind. An error stops the others' work."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    over = StopFlag()
    pool = ThreadPoolExecutor(threads, "", stop_on, (*_this_thread.stop_flags, over))
    try:
        return list(pool.map(function, items))
    finally:
        over.is_set = True
        pool.shutdown(cancel_futures=True)


def each_file(function: Callable[[_T], _R], items: Sequence[_T], remote: bool) -> list[_R]:
    """Map a quick look at a file over many files, overlapping the waits if they are remote."""
    return in_threads(function, items, 32 if remote else 1)


def cpu_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Executor:
    """Runs a plan's prefetching. This base has no threads, so work waits until it is needed.

    Attributes:
        width: How many tasks it can run at once.
        stopped: Its owner sets this when the plan is abandoned.
    """

    width = 0

    def __init__(self, stopped: StopFlag | None = None) -> None:
        self.stopped = stopped or StopFlag()

    def submit(self, task: Callable[[], None]) -> None:
        """Have a thread run a task."""

    def run_queued_task(self) -> bool:
        """Run one queued task on this thread, which is one of the executor's, if there is one."""
        return False


class RequestExecutor(Executor):
    """A new thread for each task. Remote requests mostly wait, so they stay out of the pool."""

    width = 16

    def submit(self, task: Callable[[], None]) -> None:
        def run() -> None:
            stop_on(self.stopped)
            task()

        threading.Thread(target=run, name="torchrec_io request", daemon=True).start()


class Prefetch(Generic[_R]):
    """Work that an executor does early, if it gets to it before the result is needed.

    `result` does the work itself if no thread has begun it, so a pool's own threads may call it.
    """

    def __init__(self, work: Callable[[], _R], executor: Executor) -> None:
        self._work: Callable[[], _R] | None = work
        self._error: BaseException | None = None
        self._running, self._executor = threading.Lock(), executor
        executor.submit(lambda: self._run(wait=False))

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
        while self._running.locked() and self._executor.run_queued_task():
            pass
        self._run(wait=True)
        if self._error is not None:
            raise self._error
        return self._result
