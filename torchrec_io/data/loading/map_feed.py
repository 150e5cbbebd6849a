"""Map-style data as feeds: one order an epoch, of which each rank takes its share."""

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
from .job import Batching, BlockPlan, Blocks, Feed, Job, Parts, Plan

_ORDER_AT_ONCE = 1 << 14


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
        return self.share.steps(self._total())

    def plan(self, this: Pass, position: Any, executor: Executor) -> Plan:
        steps = self.batching._replace(size=None, drop_last=False)  # Each row is a whole step.
        return BlockPlan(self._blocks(this, position or 0), steps, self._job_of)

    def others_go_on(self, position: Any) -> bool:
        return self.share.is_uneven and (position or 0) < self._total()

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        step = -(-(position or 0) // self.share.stride)
        return [((step + turn) % workers, position) for turn in range(workers)]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        return place

    def _blocks(self, this: Pass, done: int) -> Blocks:
        """Yield a worker's steps. Their table is what `_order` returns."""
        share, total = self.share.shifted(this), self._total()
        stride, size = share.stride, 1 if self.batch_size else self.singles_a_job
        for steps in share.positions(done, total, self._steps_at_once(share, this.workers)):
            step = -(-done // stride)
            own = np.arange((this.worker - step) % this.workers, len(steps), this.workers)
            if len(own):
                table = self._order(steps[own].ravel(), this)
                after = np.minimum(done + (own + 1) * stride, total).tolist()
                for first in range(0, len(own), size):
                    yield table, after, range(first, min(first + size, len(own)))
            done += len(steps) * stride

    def _job_of(self, parts: Parts) -> Job:
        size = self.batch_size or 1
        selections, seeds = [], []
        for (selection, own_seeds), steps in parts:
            rows = slice(steps.start * size, steps.stop * size)
            selections.append(selection[rows])
            seeds.append(own_seeds[rows])
        if len(parts) == 1:
            return Job(self.read, selections[0], known_seeds(seeds[0]))
        return Job(self.read, np.concatenate(selections), known_seeds(np.concatenate(seeds)))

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
        return {"data": self._digests(self._mixing.members), **own, **self._mixing.layout}

    def _total(self) -> int:
        return self._blend.total

    def _steps_at_once(self, share: Share, workers: int) -> int:
        # The others' positions are worked out too. A job never reaches over two tables.
        unit = 1 if self.batch_size else workers * self.singles_a_job
        return unit * max(1, _ORDER_AT_ONCE // share.stride // unit)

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
            dataset, indices = self._mixing.members[member], selection[places, 1]
            return indexed.read(dataset, self.given, indices, seeds_at(seeds, places), allocate)

        return interleave(selection[:, 0], read_member, allocate)
