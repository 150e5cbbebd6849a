"""A pool of threads that plan and run jobs, and give their results in order."""

import _thread
import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ...storage.threads import Executor, stop_on

_T = TypeVar("_T")
_END = object()
_CLOSE_SECONDS, _PAUSE_SECONDS = 1, 10
_BUSY_SECONDS, _GIL_SECONDS = 1e-3, 5e-5

_busy: dict[int, Any] = {}
"""Each pool thread's lock, by the thread's id. It holds that while it runs a job."""
_paused: dict[int, list[Any]] = {}  # The locks that were taken, by the thread that is forking.


class ThreadPool(Executor):
    """The threads of one loop.

    The loop's own thread takes no lock. It only waits on a `SimpleQueue`, which a Ctrl-C can
    interrupt at any moment without leaving anything half done.
    """

    def __init__(self, threads: int, *setup: Callable[[], object]) -> None:
        """Each thread calls the functions in `setup` first."""
        super().__init__()
        self.width, self._setup, self._pid = threads, setup, os.getpid()
        self._tasks: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        # Each result that the loop has room for is a queue, which a thread puts its reply in.
        self._requests: SimpleQueue[SimpleQueue[Any]] = SimpleQueue()
        self._replies: deque[SimpleQueue[Any]] = deque()
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None

    def map(self, run: Callable[..., _T], jobs: Iterator[Any], depth: int) -> Iterator[_T]:
        """Start the threads, once, and yield each `run(*job)`, with up to `depth` under way."""
        for _ in range(depth):
            self._request()
        # `Thread.start` takes locks, so it is left to a thread that Ctrl-C does not reach.
        _thread.start_new_thread(self._start_threads, (partial(self._take_turn, run, jobs),))
        yielded = time.perf_counter()
        while not self.stopped.is_set:
            if os.getpid() != self._pid:
                raise RuntimeError("A fork has no copy of a running loop's threads. Start another.")
            # A busy loop lets go of the GIL often, but too briefly for a thread to wake and take
            # it. The threads would then work only once the loop had run out of batches.
            if time.perf_counter() - yielded > _BUSY_SECONDS and not self._replies[0].empty():
                time.sleep(_GIL_SECONDS)
            result, error = self._replies[0].get()
            self._replies.popleft()
            if error is not None:
                raise error
            if result is _END:
                break
            self._request()
            yielded = time.perf_counter()
            yield result
            del result
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Stop the threads. One that is stuck in a job is left to end by itself."""
        with keeping_interrupt():
            try:
                self._stop()
            except BaseException:  # Interrupted, it may have left threads waiting.
                self._stop()
                raise
            deadline = time.monotonic() + _CLOSE_SECONDS
            # The garbage collector may close a loop on any thread, one of these included.
            if threading.get_ident() not in _busy and not sys.is_finalizing():
                while self._threads:
                    self._threads.pop().join(deadline - time.monotonic())

    def submit(self, task: Callable[[], None]) -> None:
        if self.width:
            self._tasks.put(partial(_while_busy, task))

    def run_queued_task(self) -> bool:
        # Only the plan calls this, and it has the one turn. So all queued tasks are prefetches.
        try:
            task = self._tasks.get_nowait()
        except Empty:
            return False
        if task is None:
            self._tasks.put(None)
            return False
        task()
        return True

    def _request(self) -> None:
        reply: SimpleQueue[Any] = SimpleQueue()
        self._replies.append(reply)
        self._requests.put(reply)

    def _stop(self, failure: BaseException | None = None) -> None:
        self._failure = self._failure or failure
        self.stopped.is_set = True
        self._tasks.put(None)
        self._requests.put(SimpleQueue())
        for reply in self._replies.copy():
            reply.put((_END, None))

    def _start_threads(self, first_task: Callable[[], None]) -> None:
        try:
            while len(self._threads) < self.width and not self.stopped.is_set:
                thread = threading.Thread(target=self._work, name="torchrec_io", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._tasks.put(first_task)
        except BaseException as error:
            self._stop(error)

    def _work(self) -> None:
        _busy[threading.get_ident()] = threading.RLock()
        stop_on(self.stopped)
        try:
            for step in self._setup:
                _while_busy(step)
            while (task := self._tasks.get()) and not self.stopped.is_set:
                task()
                del task
        except BaseException as error:
            self._stop(error)
        finally:
            self._tasks.put(None)  # For the next thread.
            del _busy[threading.get_ident()]

    def _take_turn(self, run: Callable[..., Any], jobs: Iterator[Any]) -> None:
        """Plan one job and run it. There is one turn, so no thread waits for another to plan."""
        reply = self._requests.get()
        with _busy[threading.get_ident()]:
            try:
                job = None if self.stopped.is_set else next(jobs, None)
                if job:
                    self._tasks.put(partial(self._take_turn, run, jobs))
                reply.put((run(*job) if job else _END, None))
            except BaseException as error:
                reply.put((None, error))
            job = None


def _while_busy(task: Callable[[], object]) -> None:
    with _busy[threading.get_ident()]:
        task()


@contextmanager
def keeping_interrupt() -> Iterator[None]:
    """Deliver again, in a moment, a Ctrl-C that interrupts the closing of a loop.

    A loop that was left early is closed by a finalizer, where Python would print it and lose it.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit):  # The second is what many programs' handlers raise.
        threading.Timer(0.02, _thread.interrupt_main).start()


def _pause() -> None:
    """Hold a fork, or Python's exit, until the pool threads are between jobs.

    A job may hold any lock, such as that of torch's generator or of an import, and a child that was
    forked meanwhile would wait for it for ever. A thread that is inside torch when Python exits
    aborts the process.
    """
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
