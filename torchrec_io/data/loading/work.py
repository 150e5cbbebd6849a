"""Running a Loader's jobs, in threads or in worker processes, up to the copy to a device."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat, starmap
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ...codec import memory
from ...codec.interface import Allocate
from ...features.seeds import Seeds, seeds_at
from ...plan.state import Pass, as_lists
from ...storage.threads import Executor
from .. import randomness
from ..batch import batcher
from ..batch.collate import is_plain
from ..batch.rows import as_sample
from ..batch.samples import as_list
from ..compat.torch import stop_workers
from ..transfer import workers
from ..transfer.device import Transfer
from ..transfer.tensors import with_tensors
from .job import Feed, Job, Jobs, defer_error, raise_deferred
from .sampler_feed import SamplerFeed
from .threads import ThreadPool, keeping_interrupt

_inherited: list[Any] = []  # A fork must not even finalise its parent's workers.


@dataclass(slots=True)
class Item:
    """A batch, or a single sample, on its way to the loop."""

    worker: int
    position: Any
    """That worker's position after this item."""
    seeds: Any
    content: Any

    def mapped(self, change: Callable[[Any], Any]) -> "Item":
        self.content = change(self.content)
        return self


@dataclass
class Work(IterableDataset[Any]):
    """The rest of one epoch."""

    feed: Feed
    epoch: int
    starts: list[tuple[int, Any]]
    """Each worker and its position, in the order in which they are asked."""
    feed_collates: bool
    """Whether the stream makes its own batches, which are then what `collate_fn` is given."""
    collate_fn: Any
    has_device: bool

    def __post_init__(self) -> None:
        self._has_plain_collate = is_plain(self.collate_fn)
        self.defers_transform = self.has_device and self._has_plain_collate
        """Whether `Collate`'s transform is left for the device."""

    def in_threads(
        self, pool: ThreadPool, prefetch: int, transfer: Transfer | None
    ) -> Iterator[Item]:
        """Yield the items, staged for any transfer."""
        allocate = transfer.allocate if transfer else memory.empty
        finish = transfer.stage if transfer else with_tensors

        def items(job: Job, positions: Sequence[Any]) -> Iterator[Item]:
            return map(Item.mapped, self._items(0, job, positions, allocate), repeat(finish))

        def all_items(job: Job, positions: Sequence[Any]) -> list[Item | Exception]:
            return list(defer_error(items(job, positions)))

        jobs = self._jobs(0, pool)
        if not pool.width:
            return chain.from_iterable(starmap(items, jobs))
        # The Loader holds one more item, to know whether a batch is the last.
        results = pool.map(all_items, jobs, pool.width + prefetch - 1)
        return map(raise_deferred, chain.from_iterable(results))

    def in_workers(self, prefetch: int, stack: ExitStack) -> Iterator[Item]:
        """Yield the items from worker processes, which run until `stack` is closed."""
        dataset: Dataset[Any] = self
        planned = None
        if isinstance(self.feed, SamplerFeed):  # Its order might differ from worker to worker.
            dataset = _Planned(replace(self, feed=self.feed.without_sampler()))
            jobs = self._jobs(0, Executor())
            planned = ((job.selection, job.seeds, positions) for job, positions in jobs)
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=planned,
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
            with keeping_interrupt():
                stop_workers(batches.pop())

        return iter(lambda: next(batches[0]), None)

    def __iter__(self) -> Iterator[workers.Handover]:
        info = get_worker_info()
        assert info is not None
        return self.handovers(self.starts[info.id][0], self._jobs(info.id, Executor()))

    def handovers(self, worker: int, jobs: Jobs) -> Iterator[workers.Handover]:
        """Do jobs in a worker, and yield their items for the main process."""
        # A fork has the modes of the thread that it came from.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for job, positions in jobs:
                for item in self._items(worker, job, positions, workers.allocator()):
                    seeds = randomness.portable(item.seeds) if self.defers_transform else None
                    arrival = partial(Item, worker, as_lists(item.position), seeds)
                    yield workers.Handover(item.content, arrival)

    def _jobs(self, turn: int, executor: Executor) -> Jobs:
        worker, position = self.starts[turn]
        return self.feed.jobs(Pass(self.epoch, 0, worker, len(self.starts)), position, executor)

    def _items(
        self, worker: int, job: Job, positions: Sequence[Any], allocate: Allocate
    ) -> Iterator[Item]:
        """Do a job, and yield its batch or each of its single samples."""
        if is_worker := get_worker_info() is not None:
            randomness.seed_globals(job.seeds)
        if self.feed.batch_size:
            batch = self._collate(job.run(allocate), job.seeds, allocate)
            yield Item(worker, positions[0], job.seeds, batch)
            return
        samples = job.run(memory.empty)
        for row, position in enumerate(positions):
            seeds = seeds_at(job.seeds, slice(row, row + 1))
            if is_worker and len(positions) > 1:  # So that it does not matter where a block begins.
                randomness.seed_globals(seeds)
            sample = self._collate(as_sample(samples[row]), seeds, allocate)
            yield Item(worker, position, seeds, sample)

    def _collate(self, content: Any, seeds: Seeds, allocate: Allocate) -> Any:
        """Do all that comes between the samples and the copy to a device."""
        collate, is_batched = self.collate_fn, self.feed.batch_size is not None
        if self.feed_collates:
            content = batcher.collate(content, allocate)
        elif is_batched and self._has_plain_collate:
            content = batcher.collate(content, allocate, collate._schema)
        elif is_batched:
            content = as_list(content)
        if not self._has_plain_collate:
            return randomness.call(collate, seeds, None, "collate_fn", with_tensors(content))
        return content if self.defers_transform else collate._destination.finish(content, seeds)


@dataclass
class _Planned(Dataset[Any]):
    """Has workers do the jobs that the main process plans. An "index" is a job with one item."""

    work: Work

    def __getitem__(self, planned: Any) -> workers.Handover:
        selection, seeds, positions = planned
        job = Job(self.work.feed.read, selection, seeds)  # type: ignore[attr-defined]
        (handover,) = self.work.handovers(0, iter([(job, positions)]))
        return handover
