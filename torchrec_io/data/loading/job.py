"""The one protocol between data and whatever loads it.

A `Feed` starts a `Plan`, which says what comes next and is quick about it. The plan's `Job`s do
the work, on any thread and several at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ...features.seeds import Seeds
from ...plan.state import Pass
from ...storage.threads import Helpers
from ..batch.rows import Lazy
from ..randomness import once


class Part(NamedTuple):
    """A job's records, which can be read in one call with those of the jobs next to it."""

    job_of: "Callable[[list[Any]], Job]"
    """Gives the job for the `records` of several. Neighbours that can be joined share this."""
    records: Any
    size: int


class Job(NamedTuple):
    samples: Callable[[Allocate], Sequence[Any]]
    """Reads, checks and decodes. A sample is transformed when it is taken from the result."""
    seeds: Seeds
    part: Part | None = None
    """Set if its samples are the same whichever others they are read with."""


class Plan(ABC):
    """One worker's way through an epoch. An item is a batch or, without a size, one sample."""

    position: Any
    """The place after the last item: nested tuples of numbers, or lists from JSON."""

    @abstractmethod
    def advance(self) -> bool:
        """Add the next item to the coming job. Returns False at the end."""

    @abstractmethod
    def is_full(self) -> bool:
        """Whether the coming job has enough: one batch, or a block of single samples."""

    @abstractmethod
    def cut(self) -> Job:
        """Return the job for what was added since the last call."""

    def jobs(self) -> Iterator[tuple[Job, Sequence[Any]]]:
        """Yield each job, with the position after each of its items."""
        positions: list[Any] = []
        while self.advance():
            positions.append(self.position)
            if self.is_full():
                yield self.cut(), positions
                positions = []
        if positions:
            yield self.cut(), positions


class Feed(ABC):
    """Data, with its order, its sharding and its batch size."""

    batch_size: int | None

    @abstractmethod
    def length(self, workers: int) -> int:
        """Return this rank's items in an epoch, or raise TypeError."""

    @abstractmethod
    def layout(self, workers: int) -> dict[str, Any]:
        """Return all that a position means nothing without, as JSON-safe values."""

    @abstractmethod
    def plan(self, this: Pass, position: Any, helpers: Helpers) -> Plan:
        """Begin a worker's pass at a position, where None is the start."""

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        """From a Loader's position, return each worker and its position, in the order they go.

        By default a Loader's position is whose turn it is, and the position of each.
        """
        first, places = position or (0, [None] * workers)
        return [(worker, places[worker]) for worker in (*range(first, workers), *range(first))]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        """Return a Loader's position after an item that left `worker` at `place`."""
        places = list(position[1]) if position else [None] * workers
        places[worker] = place
        return (worker + 1) % workers, places


def interleaved(jobs: list[Job], owners: Sequence[int] | Array) -> Job:
    """Return one job whose sample i is the next of `jobs[owners[i]]`."""
    if len(jobs) == 1:
        return jobs[0]

    def places() -> Array:  # Of each sample, were the jobs' samples laid end to end.
        return np.argsort(owners, kind="stable").argsort()

    def samples(allocate: Allocate) -> Sequence[Any]:
        parts = [job.samples(memory.empty) for job in jobs]
        rows = [(part, row) for part in parts for row in range(len(part))]
        rows = [rows[place] for place in places().tolist()]
        return Lazy(lambda i: rows[i][0][rows[i][1]], len(rows))

    all_seeds = [job.seeds for job in jobs]
    return Job(samples, once(lambda: np.concatenate([seeds() for seeds in all_seeds])[places()]))


def fail_with(error: Exception) -> Any:
    """Stands in for work that failed, so that its error comes at that work's turn."""
    raise error
