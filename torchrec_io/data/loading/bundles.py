"""Quick jobs go to a thread several at a time.

Handing a job to a thread, and the Python around its native call, cost about the same however
small the job is. That part holds the GIL, so it limits how many threads are of any use.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from ...codec.interface import Allocate
from ..batch import batcher
from ..transfer.tensors import map_leaves
from .job import Job

_T = TypeVar("_T")

Planned: TypeAlias = tuple[Job, Sequence[Any]]
"""A job, and the position after each of its items."""

# A bundle stays within all of these.
_MAX_JOBS = 16
_BYTES = 14_000_000
_CPU_SECONDS = 0.01
_WALL_SECONDS = 0.05  # For jobs that wait. It allows for waiting for the GIL, 5 ms at a time.

_TIME_EVERY = 8  # After so many that are all timed.


class Bundler:
    """Sizes each bundle by what the ones before it took. Threads share one."""

    def __init__(self) -> None:
        self._numbers = count()
        self._time_share, self._bytes_share = 1.0, 0.0

    @property
    def _share(self) -> float:
        """How much of a bundle one job takes up."""
        return max(self._time_share, self._bytes_share)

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

    def run(self, work: Callable[[list[Planned]], _T], bundle: list[Planned]) -> _T:
        # Reading a thread's clock invites the scheduler to take its core while it holds the GIL.
        if (number := next(self._numbers)) >= _TIME_EVERY and number % _TIME_EVERY:
            return work(bundle)
        cpu, wall = time.thread_time(), time.perf_counter()
        result = work(bundle)
        cpu, wall = time.thread_time() - cpu, time.perf_counter() - wall
        share = max(cpu / _CPU_SECONDS, wall / _WALL_SECONDS) / len(bundle)
        self._time_share = max(share, min(self._time_share, 1) / 4)  # Bundles grow by steps.
        return result

    def weigh(self, item: Any, items_a_job: int) -> None:
        """Take note of an item as the loop will get it, after any code of the user's."""
        sizes: list[int] = []
        map_leaves(lambda leaf: sizes.append(_size(leaf)), item)
        self._bytes_share = sum(sizes) * items_a_job / _BYTES


def _size(leaf: Any) -> int:
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    return leaf.nbytes if is_dense or isinstance(leaf, np.ndarray) else 0


def batched_together(jobs: list[Job], allocate: Allocate) -> list[Any] | None:
    """Return the batches of jobs whose parts share a `job_of`, read and parsed in one call.

    Their arrays are views of the same allocations. None says to do the jobs one at a time.
    """
    parts = [job.part for job in jobs if job.part]
    if len(parts) < 2:
        return None
    try:
        samples = parts[0].job_of([part.records for part in parts]).samples(allocate)
        return batcher.collate_several(samples, [part.size for part in parts], allocate)
    except ConnectionError:  # It has been tried for minutes already.
        raise
    except Exception:  # One at a time, the error comes with its own batch.
        return None
