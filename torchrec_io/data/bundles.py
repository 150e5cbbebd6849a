"""Quick jobs go to a thread several at a time.

Handing a job to a thread, and the Python around its native call, cost about the same however
small the job is. That part holds the GIL, so it limits how many threads are of any use.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, groupby
from typing import Any, TypeAlias, TypeVar

from ..codec.interface import Allocate
from .batch.rows import split
from .feed import Job

_T = TypeVar("_T")

Planned: TypeAlias = tuple[Job, Sequence[Any]]
"""A job, and the position after each of its items."""

_MAX_JOBS = 12
_TIMED_EVERY = 8  # After so many that are all timed.
_CPU_SECONDS = 0.006  # What can be parsed in this time also bounds a bundle's memory.
_WALL_SECONDS = 0.05  # For jobs that wait. It allows for waiting for the GIL, 5 ms at a time.


class Bundler:
    """Sizes each bundle by how long the ones before it took. Threads share one."""

    def __init__(self) -> None:
        self._share = 1.0  # A running mean of how much of a bundle's time one job takes.
        self._numbers = count()

    def bundles(self, jobs: Iterator[Planned]) -> Iterator[list[Planned]]:
        bundle: list[Planned] = []
        began = time.perf_counter()
        try:
            for job in jobs:
                bundle.append(job)
                is_full = len(bundle) == _MAX_JOBS or (len(bundle) + 1) * self._share > 1
                if is_full or time.perf_counter() - began > _WALL_SECONDS:
                    yield bundle
                    bundle, began = [], time.perf_counter()
        except Exception:
            if bundle:  # A plan that fails must not take the good jobs before it along.
                yield bundle
            raise
        if bundle:
            yield bundle

    def timed(self, run: Callable[[list[Planned]], _T], bundle: list[Planned]) -> _T:
        # Reading a thread's clock invites the scheduler to take its core while it holds the GIL.
        if (number := next(self._numbers)) >= _TIMED_EVERY and number % _TIMED_EVERY:
            return run(bundle)
        cpu, wall = time.thread_time(), time.perf_counter()
        result = run(bundle)
        cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
        share = max(cpu / _CPU_SECONDS, wall / _WALL_SECONDS) / len(bundle)
        self._share = (self._share + min(share, 1)) / 2
        return result


def read_together(jobs: Sequence[Job], allocate: Allocate) -> Iterator[Job]:
    """Read and parse neighbouring batches in one call, and yield jobs that have little left to do.

    Their arrays are parts of the same allocations.
    """
    for job_of, group in groupby(jobs, lambda job: job.stretch and job.stretch.job_of):
        neighbours = list(group)
        rows = [job.stretch.rows for job in neighbours if job.stretch]
        if job_of is None or len(rows) == 1:
            yield from neighbours
            continue
        try:
            samples = job_of(slice(rows[0].start, rows[-1].stop)).samples(allocate)
        except Exception:  # One at a time, the error comes with its own batch.
            yield from neighbours
            continue
        parts = split(samples, [each.stop - each.start for each in rows])
        for job, part in zip(neighbours, parts, strict=True):
            yield Job(partial(_given, part), job.keys)


def _given(samples: Sequence[Any], allocate: Allocate) -> Sequence[Any]:
    return samples
