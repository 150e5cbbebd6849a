"""A Loader's jobs, and the threads or worker processes that run them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...codec import memory
from ...codec.interface import Allocate
from ...features.seeds import Seeds
from ...plan import order
from ...plan.state import Pass, as_tuples
from ...storage.threads import NO_HELPERS, Helpers
from .. import randomness
from ..batch import batcher
from ..batch.collate import Collate
from ..batch.rows import made, realised
from ..compat import torch as torch_compat
from ..transfer import workers as handoff
from ..transfer.device import Transfer
from .bundles import Bundler, Planned, batched_together
from .job import Feed, Job, fail_with
from .threads import Pool, interrupts_held

_inherited: list[Any] = []  # A fork must not even finalise its parent's workers.


class Item(NamedTuple):
    """A batch, or a single sample, on its way to the loop."""

    content: Any
    worker: int
    place: Any
    """That worker's position after it."""
    seeds: Seeds
    """The last of them is its own."""


@dataclass
class Work(IterableDataset[Any]):
    """The rest of one epoch."""

    feed: Feed
    epoch: int
    starts: list[tuple[int, Any]]
    """Each worker and its position, in the order in which they are asked."""
    feed_collates: bool
    collate_fn: Any
    has_device: bool

    def __post_init__(self) -> None:
        collate = self.collate_fn
        self._has_plain_collate = isinstance(collate, Collate) and not collate._is_overridden
        self.defers_transform = self.has_device and self._has_plain_collate
        """Whether `Collate`'s transform is left for the device."""

    def in_threads(self, pool: Pool | None, prefetch: int, to: Transfer | None) -> Iterator[Item]:
        """Without a pool, the work is done by whoever asks for an item."""
        allocate, bundler = to.allocate if to else memory.empty, Bundler()

        def items(bundle: list[Planned]) -> Iterator[Item]:
            for number, item in enumerate(self._bundled_items(bundle, allocate)):
                if pool and not number:
                    bundler.weigh(item.content, items_a_job=len(bundle[0][1]))
                yield item._replace(content=to.stage(item.content)) if to else item

        if pool is None:
            return chain.from_iterable(items([job]) for job in self._plan(0, NO_HELPERS))
        tasks = (
            partial(bundler.run, lambda bundle: _until_error(items(bundle)), bundle)
            for bundle in bundler.bundles(self._plan(0, pool.helpers))
        )
        # The Loader holds one more, to know whether a batch is the last.
        return chain.from_iterable(pool.map(tasks, pool.helpers.width + prefetch - 1, pauses=True))

    def in_workers(self, prefetch: int, stack: ExitStack) -> Iterator[Item]:
        loader = DataLoader(
            self,
            batch_size=None,
            collate_fn=handoff.Handover,
            num_workers=len(self.starts),
            prefetch_factor=prefetch,
            generator=torch.Generator(),  # It would draw from the global one.
        )
        batches, pid = [iter(loader)], os.getpid()

        @stack.callback
        def stop() -> None:  # A traceback can keep the iterator alive, and the workers with it.
            if os.getpid() != pid:
                _inherited.append(batches)
                return
            with interrupts_held():
                torch_compat.stop_workers(batches.pop())

        return map(Item._make, iter(lambda: next(batches[0]), None))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        info = get_worker_info()
        assert info is not None
        # A fork has the modes of the thread that it came from.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for job, places in self._plan(info.id, NO_HELPERS):
                for item in self._items(info.id, job, places, handoff.allocator()):
                    seeds = randomness.portable(item.seeds) if self.defers_transform else None
                    yield item.content, item.worker, as_tuples(item.place), seeds

    def _plan(self, turn: int, helpers: Helpers) -> Iterator[Planned]:
        worker, position = self.starts[turn]
        this = Pass(self.epoch, 0, worker, len(self.starts))
        yield from self.feed.plan(this, position, helpers).jobs()

    def _bundled_items(self, bundle: list[Planned], allocate: Allocate) -> Iterator[Item]:
        for _, group in groupby(bundle, lambda planned: planned[0].part and planned[0].part.job_of):
            neighbours = list(group)
            jobs = [job for job, _ in neighbours]
            if self._has_plain_collate and (batches := batched_together(jobs, allocate)):
                for batch, (job, places) in zip(batches, neighbours, strict=True):
                    yield Item(self._finish(batch, job.seeds), 0, places[0], job.seeds)
            else:
                for job, places in neighbours:
                    yield from self._items(0, job, places, allocate)

    def _items(
        self, turn: int, job: Job, places: Sequence[Any], allocate: Allocate
    ) -> Iterator[Item]:
        worker = self.starts[turn][0]
        in_worker = get_worker_info() is not None
        if in_worker:
            _seed(job.seeds)
        if self.feed.batch_size:
            content = self._collate(made(job.samples(allocate)), job.seeds, allocate)
            yield Item(content, worker, places[0], job.seeds)
            return
        samples = job.samples(memory.empty)
        for row, place in enumerate(places):
            seeds = partial(_key_of, job.seeds, row)
            if in_worker and len(places) > 1:  # So that it does not matter where a block begins.
                _seed(seeds)
            yield Item(self._collate(realised(samples[row]), seeds, allocate), worker, place, seeds)

    def _collate(self, content: Any, seeds: Seeds, allocate: Allocate) -> Any:
        """Do all that comes between the samples and the copy to a device."""
        collate = self.collate_fn
        if self.feed_collates:
            content = batcher.collate(content, allocate)
        if not self._has_plain_collate:
            return randomness.call(collate, seeds, None, "collate_fn", content)
        if self.feed.batch_size and not self.feed_collates:
            content = batcher.collate(content, allocate, collate._fields)
        return self._finish(content, seeds)

    def _finish(self, batch: Any, seeds: Seeds) -> Any:
        return batch if self.defers_transform else self.collate_fn._destination.finish(batch, seeds)


def _seed(seeds: Seeds) -> None:
    randomness.seed_globals(order.hash64("globals", int(seeds()[-1])))


def _key_of(seeds: Seeds, row: int) -> Any:
    return seeds()[row : row + 1]


def _until_error(items: Iterator[Item]) -> Iterator[Item]:
    """Make all items now. A bad one must not take the good ones before it along."""
    good: list[Item] = []
    try:
        good.extend(items)
    except Exception as error:
        return chain(good, map(fail_with, [error]))
    return iter(good)
