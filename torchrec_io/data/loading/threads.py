"""Threads that run jobs, and give their results in order."""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ...storage.threads import Helpers

_T = TypeVar("_T")
_END = object()
_CLOSE_SECONDS, _PAUSE_SECONDS = 1, 10
_GIL_SECONDS = 5e-5


class Pool:
    """The loop's thread only ever waits on a `SimpleQueue`, which Ctrl-C can always interrupt."""

    def __init__(self, threads: int, start: Callable[[], object] = lambda: None) -> None:
        """Each thread calls `start` first."""
        self._start, self._pid, self._is_closed = start, os.getpid(), False
        self._tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._requests: SimpleQueue[SimpleQueue[Any]] = SimpleQueue()
        self._replies: deque[SimpleQueue[Any]] = deque()
        self._threads: list[threading.Thread] = []
        self.helpers = Helpers(self._submit, threads, self._run_queued_task)

    def map(self, jobs: Iterator[Callable[[], _T]], depth: int, pauses: bool) -> Iterator[_T]:
        """Start the threads, once, and give each job's result, with up to `depth` under way.

        A busy loop lets go of the GIL often, but for too short a time for a thread to wake and take
        it, so the threads would work only once it had run out of batches. With `pauses`, a loop
        that did not have to wait sleeps just long enough.
        """
        with interrupts_held():
            for _ in range(self.helpers.width):
                self._threads.append(threading.Thread(None, self._work, "torchrec_io", daemon=True))
                self._threads[-1].start()
        for _ in range(depth):
            self._request()
        self._tasks.put(partial(self._take_turn, jobs))
        return self._results(pauses)

    def _results(self, pauses: bool) -> Iterator[Any]:
        while not self._is_closed:
            if os.getpid() != self._pid:
                raise RuntimeError("A fork has no copy of a running loop's threads. Start another.")
            was_ready = not self._replies[0].empty()
            result, error = self._replies[0].get()
            self._replies.popleft()
            if error is not None:
                raise error
            if result is _END:
                return
            self._request()
            if was_ready and pauses:
                time.sleep(_GIL_SECONDS)
            yield result
            del result

    def close(self) -> None:
        """Stop the threads. One that is stuck in a job is left to end by itself."""
        with interrupts_held():
            self._is_closed = True
            for reply in self._replies.copy():
                reply.put((_END, None))
            self._requests.put(SimpleQueue())
            for _ in self._threads:
                self._tasks.put(None)
            deadline = time.monotonic() + _CLOSE_SECONDS
            # The garbage collector may close a loop on any thread, one of these included.
            if threading.current_thread() not in self._threads and not sys.is_finalizing():
                while self._threads:
                    self._threads.pop().join(deadline - time.monotonic())

    def _request(self) -> None:
        self._replies.append(reply := SimpleQueue[Any]())
        self._requests.put(reply)

    def _submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(partial(_unless_paused, task))

    def _run_queued_task(self) -> bool:
        """Only the plan asks, and it has the turn. So what is waiting is a helper's task."""
        try:
            task = self._tasks.get_nowait()
        except Empty:
            return False
        if task is None:
            self._tasks.put(None)
            return False
        task()
        return True

    def _work(self) -> None:
        _busy[threading.get_ident()] = threading.RLock()
        try:
            _unless_paused(self._start)
            while (task := self._tasks.get()) and not self._is_closed:
                task()
                del task
        finally:
            del _busy[threading.get_ident()]

    def _take_turn(self, jobs: Iterator[Callable[[], Any]]) -> None:
        """Plan one job and run it. There is one turn, so no thread waits for another to plan."""
        reply = self._requests.get()
        with _busy[threading.get_ident()]:
            try:
                job = None if self._is_closed else next(jobs, None)
                if job:
                    self._tasks.put(partial(self._take_turn, jobs))
                reply.put((job() if job else _END, None))
            except BaseException as error:
                reply.put((None, error))
            job = None


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Put off a Ctrl-C, which would be lost in a finalizer or leave a lock of `threading` held."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:  # Not now, since a loop that was left is closed by a finalizer too.
            threading.Timer(0.02, _thread.interrupt_main).start()


# A job may hold any lock, such as that of torch's generator or of an import, and a child that was
# forked meanwhile would wait for it for ever. A thread that is inside torch when Python exits
# aborts the process. So both wait for all threads to be between jobs.

_busy: dict[int, Any] = {}
_paused: dict[int, list[Any]] = {}  # By the thread that is forking.


def _unless_paused(task: Callable[[], object]) -> None:
    with _busy[threading.get_ident()]:
        task()


def _pause() -> None:
    held = _paused[threading.get_ident()] = []
    if threading.get_ident() in _busy:  # A job that forks may be what the others wait for.
        return
    deadline = time.monotonic() + _PAUSE_SECONDS
    locks = deque(_busy.copy().values())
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
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_busy.clear)
