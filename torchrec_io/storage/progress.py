"""Progress bars, shown only on a terminal and only for work that takes a while."""

import os
import threading
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from tqdm import tqdm

from .files import Source
from .threads import cpu_count, in_threads, raise_if_stopped

Report: TypeAlias = Callable[[int], object]
_R = TypeVar("_R")


class Progress(tqdm):  # type: ignore[type-arg]
    """A progress bar that counts bytes."""

    # tqdm would otherwise leave a thread running, and create a multiprocessing lock.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, action: str, total: int) -> None:
        super().__init__(
            desc=action, total=total, unit="B", unit_scale=True, disable=None, delay=0.5
        )

    def add(self, size: int) -> None:
        """Like `update`, from any thread."""
        with self._lock:
            self.update(size)


if hasattr(os, "register_at_fork"):  # Another thread may hold the lock during a fork.
    os.register_at_fork(after_in_child=lambda: Progress.set_lock(threading.RLock()))


def with_progress(action: str, shards: list[Source], work: Callable[[int, Report], _R]) -> list[_R]:
    """Run `work(number, report)` for each shard in threads, under a bar that counts their bytes."""
    if not shards:
        return []
    remote = any(shard.location.is_remote for shard in shards)
    with Progress(action, sum(shard.size for shard in shards)) as bar:

        def run(number: int) -> _R:
            left = shards[number].size

            def report(size: int) -> None:
                nonlocal left
                raise_if_stopped()  # Ctrl-C should not wait for the end of a large shard.
                size = min(size, left)
                left -= size
                bar.add(size)

            result = work(number, report)
            report(left)
            return result

        # Each rank starts at a different shard, so that ranks share the work through the cache. A
        # prime spreads the starts.
        rank = os.environ.get("RANK", "")
        first = int(rank) * 7919 % len(shards) if rank.isdecimal() else 0
        order = [*range(first, len(shards)), *range(first)]
        results = in_threads(run, order, 16 if remote else min(cpu_count(), 16))
    return [result for _, result in sorted(zip(order, results, strict=True))]
