"""Working on several files at once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def in_threads(
    function: Callable[[_T], _R],
    items: Sequence[_T],
    threads: int,
    stop: Callable[[], None] = lambda: None,
) -> list[_R]:
    """Map `function` over `items`, leaving no thread behind. `stop` hurries any still running."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        stop()
        pool.shutdown(cancel_futures=True)


def each_file(function: Callable[[_T], _R], items: Sequence[_T], remote: bool) -> list[_R]:
    """Map a quick look at a file over many files, overlapping the waits if they are remote."""
    return in_threads(function, items, 32 if remote else 1)


def cpu_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
