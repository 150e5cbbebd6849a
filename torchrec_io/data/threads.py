"""Running jobs in threads, and getting their results in order."""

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

    The threads also advance `jobs`, one at a time, since for a stream that is where reading is
    done. An executor would leave that to the consumer, and costs more for each job.
    """
    if not threads:
        yield from (job() for job in jobs)
        return
    requests: SimpleQueue[SimpleQueue[Any] | None] = SimpleQueue()
    turn, stopping = threading.Lock(), False

    def serve() -> bool:
        reply = None
        try:
            with turn:  # So the nth request gets the nth job.
                if (reply := requests.get()) is None or stopping:
                    return False
                job = next(jobs, None)
            reply.put((job() if job else _END, None))
        except BaseException as error:
            assert reply is not None
            reply.put((None, error))
        return True

    def work() -> None:
        while serve():
            pass

    replies: deque[SimpleQueue[Any]] = deque()

    def request() -> None:
        replies.append(SimpleQueue())
        requests.put(replies[-1])

    def receive() -> Any:
        result, error = replies.popleft().get()
        if error is not None:
            raise error
        request()
        return result

    pool = [threading.Thread(target=work, name="torchrec_io", daemon=True) for _ in range(threads)]
    try:
        for thread in pool:
            thread.start()
        for _ in range(depth):
            request()
        while (result := receive()) is not _END:
            yield result
    finally:
        stopping = True
        for _ in pool:
            requests.put(None)
        # The garbage collector may close a generator on any thread, one of these included.
        if threading.current_thread() not in pool:
            for thread in pool:
                if thread.is_alive():
                    thread.join()
