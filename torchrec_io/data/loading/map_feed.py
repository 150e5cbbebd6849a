"""Map-style data as feeds: one order an epoch, of which each rank takes its share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...codec.interface import Allocate, Array
from ...features.fields import Schema
from ...features.seeds import Seeds, hashed, known_seeds, seeds_at
from ...plan import blending, order
from ...plan.sharding import Share
from ...plan.state import Pass, as_lists
from ...storage.threads import Executor
from .. import indexed
from ..batch.samples import Samples, interleave
from .job import Batching, Feed, Job, Plan, Read

_ORDER_AT_ONCE = 1 << 14


_Step = tuple[Any, Array, Any]
"""One item of a worker's pass: its selection, its seeds, and the position after it."""


@dataclass
class DatasetFeed(Feed):
    """A map-style dataset, in order or in one permutation an epoch. Subclasses have other orders.

    A position is the number of samples that all ranks together have had. Worker w makes the steps
    whose number is w modulo the number of workers.
    """

    given: Schema | None
    """The `features` of the plain `Collate` that will batch the samples, if one will."""
    dataset: Any
    shuffle: bool
    seed: int
    _data: list[str] | None = field(default=None, init=False)
    singles_a_job: ClassVar[int] = 1

    def layout(self, workers: int) -> dict[str, Any]:
        seed = self.seed if self.shuffle else None
        return {"data": self._digests([self.dataset])[0], "shuffle": self.shuffle, "seed": seed}

    def _digests(self, datasets: list[Any]) -> list[str]:
        self._data = self._data or [f"{order.hash64(indexed.identity(d)):016x}" for d in datasets]
        return list(self._data)

    def length(self, workers: int) -> int:
        share = self.share
        whole, rest = divmod(self._total(), share.stride)
        return whole + share.steps(rest)

    def plan(self, this: Pass, position: Any, executor: Executor) -> Plan:
        size = 1 if self.batch_size else self.singles_a_job
        return _MapPlan(self._steps(this, position or 0), self.read, size)

    def others_go_on(self, position: Any) -> bool:
        return self.share.is_uneven and (position or 0) < self._total()

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        step = -(-(position or 0) // self.share.stride)
        return [((step + turn) % workers, position) for turn in range(workers)]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        return place

    def _steps(self, this: Pass, done: int) -> Iterator[_Step]:
        share, total = self.share.shifted(this), self._total()
        stride = share.stride
        for block in share.positions(done, total, self._steps_at_once(share, this.workers)):
            step = -(-done // stride)
            first = (this.worker - step) % this.workers
            own, size = block[first :: this.workers], block.shape[1]
            if len(own):
                selection, seeds = self._order(own.ravel(), this)
                for i in range(len(own)):
                    rows = slice(i * size, (i + 1) * size)
                    after = done + (first + i * this.workers + 1) * stride
                    yield selection[rows], seeds[rows], min(after, total)
            done += len(block) * stride

    def _total(self) -> int:
        return len(self.dataset)

    def _steps_at_once(self, share: Share, workers: int) -> int:
        """Return for how many steps to work out the order together."""
        return workers * max(1, _ORDER_AT_ONCE // share.batch_size)

    def _order(self, positions: Array, this: Pass) -> tuple[Array, Array]:
        """Return what `read` takes for each of these positions, and each sample's seed."""
        indices = positions
        if self.shuffle:
            seed = order.hash64("order", self.seed, this.epoch)
            indices = order.permute(positions, len(self.dataset), seed)
        return indices, hashed(indices, order.hash64("samples", self.seed, this.epoch))

    def read(self, selection: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        return indexed.read(self.dataset, self.given, selection, seeds, allocate)


class _MapPlan(Plan):
    """Cuts a job for `read` from every `size` steps."""

    def __init__(self, steps: Iterator[_Step], read: Read, size: int) -> None:
        self._steps, self._read, self._size = steps, read, size
        self._added: list[_Step] = []

    def advance(self) -> Any:
        if (step := next(self._steps, None)) is None:
            return None
        self._added.append(step)
        return step[-1]

    def is_full(self) -> bool:
        return len(self._added) >= self._size

    def cut(self) -> Job:
        (selections, seeds, _), self._added = zip(*self._added, strict=True), []
        if len(seeds) == 1:
            return Job(self._read, selections[0], known_seeds(seeds[0]))
        return Job(self._read, np.concatenate(selections), known_seeds(np.concatenate(seeds)))


class Mixing(NamedTuple):
    """The arguments of a `Mixture`."""

    members: list[Any]
    phases: blending.Phases
    seed: int
    stop: str

    @property
    def layout(self) -> dict[str, Any]:
        weights = self.phases if len(self.phases) > 1 else self.phases[0][1]
        return {"weights": as_lists(weights), "seed": self.seed, "stop": self.stop}


class BlendFeed(DatasetFeed):
    """A list of datasets, mixed by weight. A sample is selected by its member and its index."""

    singles_a_job = 16

    def __init__(
        self, batching: Batching, given: Schema | None, mixing: Mixing, is_shared: bool = False
    ) -> None:
        """With `is_shared`, one position stands for all ranks and workers, as a Loader's does."""
        members, phases, seed, stop = mixing
        super().__init__(batching, given, members, True, seed)
        self._mixing, self._is_shared, self._sizes = mixing, is_shared, list(map(len, members))
        self._blend = blending.Schedule(self._sizes, phases, stop, order.hash64("mixture", seed))

    def length(self, workers: int) -> int:
        if self._mixing.stop == "never":
            raise TypeError('A Mixture with stop="never" has no fixed length.')
        return super().length(workers)

    def layout(self, workers: int) -> dict[str, Any]:
        own = {} if self._is_shared else {**self.share._asdict(), "workers": workers}
        return {"data": self._digests(self.dataset), **own, **self._mixing.layout}

    def _total(self) -> int:
        return self._blend.total

    def _steps_at_once(self, share: Share, workers: int) -> int:
        return max(1, _ORDER_AT_ONCE // share.stride)  # The others' positions are worked out too.

    def _order(self, positions: Array, this: Pass) -> tuple[Array, Array]:
        first = int(positions.min())
        members, counts = self._blend.stretch(first, int(positions.max()) + 1)
        members, counts = members[positions - first], counts[positions - first]
        indices, seeds = np.empty_like(counts), np.empty(len(counts), np.uint64)
        for member in np.unique(members).tolist():
            own = members == member
            seed = order.hash64("laps", self.seed, this.epoch, this.repeat, this.salt, member)
            indices[own] = blending.in_laps(counts[own], self._sizes[member], seed)
            # A count stands for a lap and an index, so it decides the sample's random numbers.
            seeds[own] = hashed(counts[own], seed)
        return np.stack([members, indices], axis=1), seeds

    def read(self, selection: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        def read_member(member: int, places: Array, allocate: Allocate) -> Samples:
            dataset, indices = self.dataset[member], selection[places, 1]
            return indexed.read(dataset, self.given, indices, seeds_at(seeds, places), allocate)

        return interleave(selection[:, 0], read_member, allocate)
