"""Running jobs in threads, and getting their results in order."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_END = object()


def run_ahead(
    jobs: Iterator[Callable[[], _T]], threads: int, depth: int
) -> Generator[_T, None, None]:
    """Yield each job's result, with up to `depth` jobs under way. Closing it stops the threads.

    Whoever runs a job also takes it from `jobs`, since for a stream that is where reading is done.
    The consumer counts as one of several threads: rather than sleep until a result comes, it runs
    a job itself. That keeps each core with one thread, and saves two wake-ups a batch.
    """
    if not threads:
        yield from (job() for job in jobs)
        return
    permits: SimpleQueue[bool] = SimpleQueue()  # One for each job that may start; False to stop.
    unclaimed: deque[SimpleQueue[Any]] = deque()
    replies: deque[SimpleQueue[Any]] = deque()
    turn, stopping = threading.Lock(), False

    def serve(is_consumer: bool) -> None:
        reply = None
        try:
            with turn:  # So that the nth reply gets the nth job.
                reply = unclaimed.popleft()
                job = None if stopping else next(jobs, None)
            reply.put((job() if job else _END, None))
        except BaseException as error:
            if reply is None or (is_consumer and isinstance(error, KeyboardInterrupt)):
                raise
            reply.put((None, error))

    def work() -> None:
        while permits.get():
            serve(is_consumer=False)

    def request() -> None:
        replies.append(SimpleQueue())
        unclaimed.append(replies[-1])
        permits.put(True)

    def receive() -> Any:
        with suppress(Empty):
            while threads > 1 and replies[0].empty() and permits.get_nowait():
                serve(is_consumer=True)
        result, error = replies.popleft().get()
        if error is not None:
            raise error
        request()
        return result

    pool = [
        threading.Thread(target=work, name="torchrec_io", daemon=True)
        for _ in range(max(threads - 1, 1))
    ]

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for _ in pool:
            permits.put(False)
        # The garbage collector may close a generator on any thread, one of these included.
        if threading.current_thread() not in pool:
            for thread in pool:
                if thread.is_alive():
                    thread.join()

    atexit.register(stop)  # A thread that is inside torch when Python exits aborts the process.
    try:
        for thread in pool:
            thread.start()
        for _ in range(depth):
            request()
        while (result := receive()) is not _END:
            yield result
    finally:
        atexit.unregister(stop)
        stop()
