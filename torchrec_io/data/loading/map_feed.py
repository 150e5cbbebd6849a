"""Map-style data as feeds: one order an epoch, of which each rank takes its share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ...codec.interface import Allocate, Array
from ...features.seeds import hashed
from ...plan import blending, order
from ...plan.sharding import Balance, Share
from ...plan.state import Pass
from ...storage.threads import Helpers
from .. import indexed
from ..randomness import once
from ..ranks import Ranks
from .job import Feed, Job, Part, Plan, interleaved

_ORDER_AT_ONCE = 1 << 14

_Jobs: TypeAlias = Callable[[slice], Job]
"""Gives the job for any part of some positions, whose order was worked out together."""


@dataclass
class _Numbered(Feed):
    """A position is the number of samples that all ranks together have had.

    Worker w makes the steps whose number is w modulo the number of workers.
    """

    batch_size: int | None
    drop_last: bool
    ranks: Ranks
    balance: Balance
    singles_a_job: ClassVar[int] = 1

    @abstractmethod
    def _total(self) -> int: ...

    @abstractmethod
    def _steps_at_once(self, share: Share, workers: int) -> int: ...

    @abstractmethod
    def _jobs(self, positions: Array, this: Pass) -> _Jobs: ...

    @property
    def share(self) -> Share:
        return Share(*self.ranks.resolve(), self.batch_size or 1, self.balance, self.drop_last)

    def length(self, workers: int) -> int:
        share = self.share
        whole, rest = divmod(self._total(), share.stride)
        return whole + share.steps(rest)

    def plan(self, this: Pass, position: Any, helpers: Helpers) -> Plan:
        return _NumberedPlan(self._steps(this, position or 0), self)

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        step = -(-(position or 0) // self.share.stride)
        return [((step + turn) % workers, position) for turn in range(workers)]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        return place

    def _steps(self, this: Pass, done: int) -> Iterator[tuple[_Jobs, slice, int]]:
        """Yield what makes each of a worker's steps, and the position after it."""
        share, total = self.share, self._total()
        for block in share.positions(done, total, self._steps_at_once(share, this.workers)):
            step = -(-done // share.stride)
            first = (this.worker - step) % this.workers
            own, size = block[first :: this.workers], block.shape[1]
            if len(own):
                jobs = self._jobs(own.ravel(), this)
                for i in range(len(own)):
                    after = done + (first + i * this.workers + 1) * share.stride
                    yield jobs, slice(i * size, (i + 1) * size), min(after, total)
            done += len(block) * share.stride


class _NumberedPlan(Plan):
    def __init__(self, steps: Iterator[tuple[_Jobs, slice, int]], feed: _Numbered) -> None:
        self._steps, self._room = steps, 1 if feed.batch_size else feed.singles_a_job
        self._parts: list[tuple[_Jobs, slice]] = []
        self._count = 0

    def advance(self) -> bool:
        if (step := next(self._steps, None)) is None:
            return False
        jobs, rows, self.position = step
        if self._parts and self._parts[-1][0] is jobs:
            rows = slice(self._parts.pop()[1].start, rows.stop)
        self._parts.append((jobs, rows))
        self._count += 1
        return True

    def is_full(self) -> bool:
        return self._count >= self._room

    def cut(self) -> Job:
        parts, self._parts, self._count = self._parts, [], 0
        jobs = [make(rows) for make, rows in parts]
        if len(jobs) == 1:
            return jobs[0]
        sizes = [rows.stop - rows.start for _, rows in parts]
        return interleaved(jobs, np.arange(len(jobs)).repeat(sizes))


@dataclass
class Sampler(_Numbered):
    """One dataset, in order or in one permutation an epoch."""

    dataset: Any
    shuffle: bool
    seed: int
    _data: str | None = None

    def layout(self, workers: int) -> dict[str, Any]:
        self._data = self._data or _digest(self.dataset)
        seed = self.seed if self.shuffle else None
        return {"data": self._data, "shuffle": self.shuffle, "seed": seed}

    def _total(self) -> int:
        return len(self.dataset)

    def _steps_at_once(self, share: Share, workers: int) -> int:
        return workers * max(1, _ORDER_AT_ONCE // share.batch_size)

    def _jobs(self, positions: Array, this: Pass) -> _Jobs:
        indices = positions
        if self.shuffle:
            key = order.hash64("order", self.seed, this.epoch)
            indices = order.permute(positions, len(self.dataset), key)
        key = order.hash64("samples", self.seed, this.epoch)
        job_of = partial(_job, indexed.fetcher(self.dataset, indices), indices, key)
        if not (self.batch_size and indexed.reads_batches_together(self.dataset)):
            return job_of

        def joined(rows: list[slice]) -> Job:
            return job_of(slice(rows[0].start, rows[-1].stop))

        def as_part(rows: slice) -> Job:
            samples, seeds, _ = job_of(rows)
            return Job(samples, seeds, Part(joined, rows, rows.stop - rows.start))

        return as_part


@dataclass
class Blender(_Numbered):
    """Several datasets, by weight."""

    datasets: list[Any]
    weights: list[float]
    seed: int
    stop: str
    is_shared: bool
    """Whether one position stands for all ranks and workers, as a Loader's does."""
    singles_a_job: ClassVar[int] = 16

    def __post_init__(self) -> None:
        self._sizes = list(map(len, self.datasets))
        key = order.hash64("mixture", self.seed)
        self._blend = blending.Blend(self._sizes, self.weights, self.stop, key)
        self._data: list[str] = []

    def length(self, workers: int) -> int:
        if self.stop == "never":
            raise TypeError('A Mixture with stop="never" has no fixed length.')
        return super().length(workers)

    def layout(self, workers: int) -> dict[str, Any]:
        self._data = self._data or list(map(_digest, self.datasets))
        own = {} if self.is_shared else {**self.share._asdict(), "workers": workers}
        settings = {"weights": list(self.weights), "seed": self.seed, "stop": self.stop}
        return {"data": list(self._data), **own, **settings}

    def _total(self) -> int:
        return self._blend.total

    def _steps_at_once(self, share: Share, workers: int) -> int:
        return max(1, _ORDER_AT_ONCE // share.stride)  # The others' positions are worked out too.

    def _jobs(self, positions: Array, this: Pass) -> _Jobs:
        first = int(positions.min())
        members, counts = self._blend.stretch(first, int(positions.max()) + 1)
        members, counts = members[positions - first], counts[positions - first]
        ranks, makers = np.empty_like(members), {}  # Each sample's place among its member's.
        for member in np.unique(members).tolist():
            own = members == member
            key = order.hash64("laps", self.seed, this.epoch, this.repeat, this.salt, member)
            indices = blending.in_laps(counts[own], self._sizes[member], key)
            ranks[own] = np.arange(len(indices))
            # A count stands for a lap and an index, so it decides the sample's random numbers.
            fetch = indexed.fetcher(self.datasets[member], indices)
            makers[member] = partial(_job, fetch, counts[own], key)

        def job(rows: slice) -> Job:
            present, firsts, owners, sizes = np.unique(
                members[rows], return_index=True, return_inverse=True, return_counts=True
            )
            parts = zip(present.tolist(), ranks[rows][firsts].tolist(), sizes.tolist(), strict=True)
            return interleaved([makers[m](slice(at, at + size)) for m, at, size in parts], owners)

        return job


def _job(fetch: indexed.Fetch, numbers: Array, key: int, rows: slice) -> Job:
    seeds = once(lambda: hashed(numbers[rows], key))

    def samples(allocate: Allocate) -> Sequence[Any]:
        return fetch(rows, seeds, allocate)

    return Job(samples, seeds)


def _digest(dataset: Any) -> str:
    return f"{order.hash64(indexed.identity(dataset)):016x}"
