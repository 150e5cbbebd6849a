"""The short way to the fastest correct loop."""

import operator
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..plan import sharding
from ..plan.sharding import Balance
from ..storage.threads import cpu_count
from .batch import batcher as batching
from .batch.collate import Collate
from .feeds import Feed, MapFeed, StreamFeed
from .iterable import STATE_VERSION, Job, Stream, check_layout, check_version
from .pool import run_ahead
from .ranks import Ranks
from .transfer import device as devices
from .transfer import handoff
from .transfer.device import Device

_MAX_THREADS = 8


class Loader:
    """Batches from a dataset: prefetched, sharded by rank, on a device, and resumable.

    The epoch advances with its last batch. A loop that was left early starts again where it began:
    at the start of that epoch, or at a loaded state's place in it.

    Args:
        dataset: A `TFRecordDataset`, a `Subset` or other map-style dataset, or a stream. A stream
            brings its own order and sharding.
        batch_size: Samples a batch, on each rank. None passes on the dataset's items.
        shuffle: Gives each epoch one permutation of all samples, decided by `(seed, epoch)`.
        seed: It must be the same on all ranks.
        drop_last: Leaves out a last step that is short.
        threads: How many read and parse: by default this rank's share of the cores, up to 8.
            0 does the work in the loop.
        num_workers: Uses worker processes instead, which suits a `transform` that holds the GIL.
        prefetch: Batches kept ready, besides those being made; or for each worker process.
        collate_fn: Maps a list of samples to a batch. By default, `Collate()`.
        device: Where batches go. The next one is copied on a side stream while this one trains.
        rank: By default torch.distributed's, or torchrun's.
        world_size: Likewise. 1 turns sharding off.
        balance: When the last step has fewer samples than there are ranks, "pad" repeats some,
            "drop" leaves it out, and "none" gives it to some ranks only.

    Example:
        >>> dataset = tio.TFRecordDataset("train.tfrecord", {"label": tio.Fixed(torch.int64)})
        >>> loader = tio.Loader(dataset, batch_size=4, shuffle=True)
        >>> [len(batch["label"]) for batch in loader], loader.epoch
        ([4, 4, 2], 1)
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        threads: int | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        collate_fn: Callable[[Any], Any] | None = None,
        device: Device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        balance: Balance = "pad",
    ) -> None:
        sharding.check_options(balance, batch_size=batch_size, prefetch=prefetch)
        if num_workers < 0 or (threads or 0) < 0:
            raise ValueError("threads and num_workers cannot be negative.")
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs batch_size.")
        self.dataset, self.batch_size = dataset, batch_size and int(batch_size)
        self._threads, self._workers, self._prefetch = threads, num_workers, prefetch
        self._collate, self._device = collate_fn or Collate(), devices.check(device)
        if isinstance(collate_fn, Collate) and (own := collate_fn._destination.device):
            if device is not None and self._device != own:
                raise ValueError(f"collate_fn has device={own}, but the Loader has {device}.")
            self._device = own

        lanes = max(num_workers, 1)
        self._feed: Feed
        if isinstance(dataset, Stream):
            if shuffle or seed or rank is not None or world_size is not None or balance != "pad":
                raise ValueError("Give shuffle, seed, rank, world_size and balance to the stream.")
            self._feed = StreamFeed(dataset, self.batch_size, drop_last, lanes)
        elif isinstance(dataset, IterableDataset):
            raise TypeError("A Loader cannot shard or resume this iterable. Use a DataLoader.")
        else:
            order_seed = operator.index(seed) if shuffle else None
            ranks = Ranks(rank, world_size)
            self._feed = MapFeed(
                dataset, self.batch_size, order_seed, drop_last, ranks, balance, lanes
            )
        self._epoch = 0
        self._start: Any = None  # Where a pass begins: None, unless a state was loaded.
        self._position: Any = None
        self._epoch_calls = 0

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        if isinstance(self.dataset, Stream):  # Follow a `set_epoch` made on the stream itself.
            epochs = self.dataset._epochs
            if epochs.calls != self._epoch_calls:
                self._epoch_calls = epochs.calls
                self._move_to(epochs.get() or 0)
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one keeps a loaded state's place."""
        if operator.index(epoch) != self.epoch:
            self._move_to(operator.index(epoch))

    def _move_to(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._start, self._position = epoch, None, None

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop received, as JSON-safe values."""
        return {
            "version": STATE_VERSION,
            "layout": self._feed.layout(),
            "epoch": self.epoch,
            "position": _as_lists(self._position),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place. A state from other data or another order is refused."""
        check_version(state)
        layout = self._feed.layout()
        if state["position"] is None and "rank" in layout:
            layout = {"data": layout["data"]}  # Between epochs, a stream can be split in any way.
        check_layout(state["layout"], layout)
        self.set_epoch(state["epoch"])
        self._start = self._position = _as_lists(state["position"])

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return len(self._feed)

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        position = self._position = self._start
        device = self._device and devices.current(self._device)
        work = _Work(self._feed, epoch, position, self._collate, on_host=device is None)
        source = (
            self._from_workers(work, device) if self._workers else self._from_threads(work, device)
        )
        with closing(source):
            for deliver, note, is_last in _one_ahead(source, device):
                batch = deliver()
                if device and isinstance(self._collate, Collate):
                    batch = self._collate._destination.finish(batch)
                position = self._feed.advance(position, note)
                if self._epoch == epoch:
                    self._position = position
                    self._move_to(epoch + is_last)
                yield batch
        if self._epoch == epoch:  # It had no batches.
            self._move_to(epoch + 1)

    def _from_threads(
        self, work: "_Work", device: torch.device | None
    ) -> Generator[tuple[Any, Any], None, None]:
        def run(job: Job, note: Any) -> tuple[Any, Any]:
            batch = work.finish(job)
            return devices.stage(batch, device) if device else batch, note

        threads = self._threads
        if threads is None:
            share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            threads = min(max(share, 1), _MAX_THREADS)
        jobs = (partial(run, job, note) for job, note in work.lane(0))
        return run_ahead(jobs, threads, threads + self._prefetch - 1)  # _one_ahead holds another.

    def _from_workers(
        self, work: "_Work", device: torch.device | None
    ) -> Generator[tuple[Any, Any], None, None]:
        batches: Any = iter(
            DataLoader(
                work,
                batch_size=None,
                collate_fn=handoff.Parcel,
                num_workers=self._workers,
                prefetch_factor=self._prefetch,
            )
        )
        try:
            for batch, note in batches:
                yield devices.stage(batch, device) if device else batch, note
        finally:
            # A traceback can keep the iterator alive, and the workers with it.
            batches._shutdown_workers()


class _Work(IterableDataset[Any]):
    """The rest of one epoch."""

    def __init__(
        self, feed: Feed, epoch: int, position: Any, collate: Callable[[Any], Any], on_host: bool
    ) -> None:
        self.lane = partial(feed.lane, epoch, position)
        self._is_batched, self._collate, self._on_host = feed.is_batched, collate, on_host

    def finish(self, job: Job) -> Any:
        """Do all that comes before the copy to a device."""
        if not isinstance(self._collate, Collate):
            return self._collate(job())
        batch = job() if self._is_batched else batching.collate(job(), self._collate._fields)
        return self._collate._destination.finish(batch) if self._on_host else batch

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        info = get_worker_info()
        assert info is not None
        return ((self.finish(job), note) for job, note in self.lane(info.id))


def _one_ahead(
    source: Iterator[tuple[Any, Any]], device: torch.device | None
) -> Iterator[tuple[Callable[[], Any], Any, bool]]:
    """Yield what delivers each batch, its note, and whether it is the last.

    By then, the next batch's copy has started.
    """
    start = devices.SideStream(device).start if device else lambda batch: lambda: batch
    held = None
    try:
        for batch, note in source:
            ready, held = held, (start(batch), note)
            if ready:
                yield *ready, False
    except Exception:
        if held:  # A bad batch must not take the good one before it along.
            yield *held, False
        raise
    if held:
        yield *held, True


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value
