"""A map-style dataset as a feed: one permutation an epoch, of which each rank takes its share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..codec.interface import Array
from ..features.keys import hashed
from ..plan import order
from ..plan.sharding import Balance, Share
from ..plan.state import Pass
from ..storage.threads import Helpers
from . import indexed, randomness
from .feed import Feed, Job, Plan
from .ranks import Ranks

_ORDER_AT_ONCE = 1 << 14


@dataclass
class Sampler(Feed):
    """A position is the number of samples that all ranks together have had."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    shuffle: bool
    seed: int
    ranks: Ranks
    balance: Balance
    _data: str | None = None

    @property
    def share(self) -> Share:
        return Share(*self.ranks.resolve(), self.batch_size or 1, self.balance, self.drop_last)

    def length(self, workers: int) -> int:
        share = self.share
        whole, rest = divmod(len(self.dataset), share.batch_size * share.world_size)
        return whole + share.steps(rest)

    def layout(self, workers: int) -> dict[str, Any]:
        self._data = self._data or f"{order.key(indexed.identity(self.dataset)):016x}"
        seed = self.seed if self.shuffle else None
        return {"data": self._data, "shuffle": self.shuffle, "seed": seed}

    def plan(self, this: Pass, position: Any, helpers: Helpers) -> Plan:
        key = order.key("samples", self.seed, this.epoch)

        def job(indices: Array) -> Job:
            keys = randomness.once(partial(hashed, indices, key))
            return Job(partial(indexed.fetch, self.dataset, indices, keys), keys)

        return Listed((job(indices), after) for indices, after in self._steps(this, position or 0))

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        return [(worker, position) for worker in range(workers)]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        return place

    def _steps(self, this: Pass, done: int) -> Iterator[tuple[Array, int]]:
        """Yield the indices of each of a worker's batches, and the position after it."""
        share, total, step = self.share, len(self.dataset), 0
        stride = share.batch_size * share.world_size
        at_once = this.workers * max(1, _ORDER_AT_ONCE // share.batch_size)
        for block in share.positions(done, total, at_once):
            first = (this.worker - step) % this.workers
            batches = block[first :: this.workers]
            if self.shuffle:
                key = order.key("order", self.seed, this.epoch)
                batches = order.permute(batches.ravel(), total, key).reshape(batches.shape)
            for i, indices in enumerate(batches):
                yield indices, min(done + (step + first + i * this.workers + 1) * stride, total)
            step += len(block)


class Listed(Plan):
    """A plan in which each item is a job."""

    def __init__(self, items: Iterator[tuple[Job, Any]]) -> None:
        self._items = items

    def advance(self) -> bool:
        if item := next(self._items, None):
            self._job, self.position = item
        return item is not None

    def is_full(self) -> bool:
        return True

    def cut(self) -> Job:
        return self._job
