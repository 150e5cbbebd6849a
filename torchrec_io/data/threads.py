"""Running jobs in threads, and getting their results in order."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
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
    requests: SimpleQueue[SimpleQueue[Any] | None] = SimpleQueue()
    turn, stopping = threading.Lock(), False

    def serve(may_wait: bool) -> bool:
        """Run the next job. False if there is none to be had."""
        reply = None
        # The lock makes the nth request get the nth job. Ctrl-C can leave the consumer holding it.
        if not turn.acquire(timeout=0.1 * may_wait):
            return may_wait and not stopping
        try:
            try:
                if (not may_wait and requests.empty()) or not (reply := requests.get()) or stopping:
                    return False
                job = next(jobs, None)
            finally:
                turn.release()
            reply.put((job() if job else _END, None))
        except BaseException as error:
            if reply is None or (isinstance(error, KeyboardInterrupt) and not may_wait):
                raise
            reply.put((None, error))
        return True

    def work() -> None:
        while serve(may_wait=True):
            pass

    replies: deque[SimpleQueue[Any]] = deque()

    def request() -> None:
        replies.append(SimpleQueue())
        requests.put(replies[-1])

    def receive() -> Any:
        while threads > 1 and replies[0].empty() and serve(may_wait=False):
            pass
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
            requests.put(None)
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
