"""The short way to the fastest correct loop."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

from torch.utils.data import IterableDataset

from ...errors import positive
from ...features.fields import Schema
from ...plan import sharding
from ...plan import state as states
from ...plan.sharding import Balance
from .. import indexed
from ..batch.collate import Collate, is_plain
from ..compat.lightning import Advance, LightningTracker
from ..iterable import Stream
from ..mixture import Mixture
from ..ranks import Ranks
from ..transfer import gpu
from ..transfer.device import Transfer, transfer_to
from ..transfer.gpu import Device
from ..transfer.tensors import with_tensors
from .job import Batching, Feed, defer_error, raise_deferred
from .map_feed import BlendFeed, DatasetFeed
from .sampler_feed import SamplerFeed
from .thread_count import default_threads
from .threads import ThreadPool
from .work import Item, Work


class Loader:
    """Batches from a dataset: prefetched, sharded by rank, on a device, and resumable.

    The epoch advances with its last batch. A loop that was left early starts again where it began:
    at the start of that epoch, or at a loaded state's position. Under Lightning, it follows
    that trainer's epochs and checkpoints.

    Args:
        dataset: A `TFRecordDataset`, a `Subset` or other map-style dataset, a stream or a
            `Mixture`. A stream brings its own order and sharding, and a mixture its order.
        batch_size: Samples a batch, on each rank. None passes on the dataset's items.
        shuffle: Gives each epoch one permutation of all samples, decided by `(seed, epoch)`.
        sampler: Gives the whole job's order of indices, as for a DataLoader. It is sharded and
            resumed as `shuffle`'s is. One with `num_replicas` gives this rank's share.
        batch_sampler: Likewise gives lists of indices, which are dealt to the ranks in turn.
        seed: Decides the order, and the numbers of `rng()`. It must be the same on all ranks.
        drop_last: Leaves out a last step that is short.
        threads: How many run the jobs: by default this rank's share of the cores, up to 8, or
            32 for images without a transform. A dataset that is not ours gets one, as it may not
            be thread-safe. 0 does the work in the loop.
        num_workers: Uses worker processes instead, which suits a `transform` that holds the GIL.
        prefetch: Batches kept ready, besides those being made; or for each worker process.
        collate_fn: Maps a list of samples to a batch. By default, `Collate()`.
        device: Where batches go. The next one is copied on a side stream while this one trains.
        rank: By default a trainer's data-parallel rank, torch.distributed's, or torchrun's.
        world_size: Likewise. 1 turns sharding off.
        balance: When the last step has fewer samples than there are ranks, "pad" repeats some,
            "drop" leaves it out, and "none" gives it to some ranks only.

    Examples:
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
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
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
        sharding.check_balance(balance)
        batch_size, prefetch = positive("batch_size", batch_size), positive("prefetch", prefetch)
        if num_workers < 0 or (threads or 0) < 0:
            raise ValueError("threads and num_workers cannot be negative.")
        if drop_last and batch_size is None:
            raise ValueError("drop_last needs batch_size.")
        order = sampler if batch_sampler is None else batch_sampler
        if order is not None:
            _check_sampler(order, dataset, shuffle)
        if batch_sampler is not None and (batch_size or sampler is not None):
            raise ValueError("batch_sampler makes the batches. Leave out batch_size and sampler.")
        self.dataset, self.batch_size = dataset, batch_size
        self._threads, self._workers, self._prefetch = threads, num_workers, prefetch
        self._collate, to = collate_fn or Collate(), gpu.check(device)
        if isinstance(collate_fn, Collate) and (own := collate_fn._destination.device):
            if device is not None and to != own:
                raise ValueError(f"collate_fn has device={own}, but the Loader has {device}.")
            to = own
            if not is_plain(collate_fn) and own.type != "cuda":
                self._threads = 0  # It makes its own copies, which only CUDA allows in a thread.
        self._device = to
        has_batches = batch_size or batch_sampler is not None
        given = self._collate._schema if is_plain(self._collate) and has_batches else None

        self._feed: Feed
        if isinstance(dataset, Stream):
            dataset._refuse_own_iter("A Loader")
        if isinstance(dataset, Stream) and dataset._batching:
            if shuffle or seed or rank is not None or world_size is not None or balance != "pad":
                raise ValueError("Give shuffle, seed, rank, world_size and balance to the stream.")
            if dataset.batch_size and (batch_size not in (None, dataset.batch_size) or drop_last):
                raise ValueError(
                    "The stream batches by itself. Leave out batch_size and drop_last."
                )
            self._feed = dataset._feed(None if dataset.batch_size else self.batch_size, drop_last)
        else:
            batching = Batching(self.batch_size, drop_last, Ranks(rank, world_size), balance)
            seed, is_batched = operator.index(seed), batch_sampler is not None
            if order is None:
                self._feed = _map_style_feed(dataset, batching, given, shuffle, seed)
            else:
                self._feed = SamplerFeed(batching, given, dataset, False, seed, order, is_batched)
        self._tracker = LightningTracker()
        self._epoch_calls = 0

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._synced_tracker().epoch

    def _synced_tracker(self) -> LightningTracker:
        """Return the epoch tracker, after applying any `set_epoch` called on the stream."""
        if isinstance(self.dataset, Stream) and self.dataset._epochs.calls != self._epoch_calls:
            self._epoch_calls = self.dataset._epochs.calls
            self._tracker.set_epoch(self.dataset._epochs.get() or 0)
        return self._tracker

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Setting a loaded state's epoch keeps its position."""
        self._synced_tracker().set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop received, as JSON-safe values."""
        epoch, position = self._synced_tracker().resume_point()
        return states.to_state(self._feed.layout(self._workers or 1), epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state that any rank saved. Other data or another order is refused."""
        (epoch, ranks, position), workers = states.from_state(state), self._workers or 1
        layout = self._feed.layout(workers)
        if position is None and "rank" in layout:
            layout = {"data": layout["data"]}  # Between epochs, a stream can be split in any way.
        states.check_layout(state["layout"], layout, position)
        if position is not None and isinstance(self._feed, SamplerFeed):
            self._feed.check(epoch, position)
        if position is not None and ranks != states.ranks_of(layout):
            passes = [states.Pass(epoch, 0, worker, workers) for worker in range(workers)]
            position = self._feed.on_this_rank(passes, *position)
        self._synced_tracker().load(epoch, states.as_lists(position))

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return self._feed.length(self._workers or 1)

    def __iter__(self) -> Iterator[Any]:
        return self._synced_tracker().iterate(self, self._loop)

    def _loop(self, advance: Advance) -> Iterator[Any]:
        tracker, workers = self._synced_tracker(), self._workers or 1
        if (loop := tracker.begin()) is None:
            return
        transfer = transfer_to(self._device) if self._device else None
        work = Work(
            self._feed,
            loop.epoch,
            self._feed.split(loop.position, workers),
            feed_collates=isinstance(self.dataset, Stream) and bool(self.dataset.batch_size),
            collate_fn=self._collate,
            has_device=transfer is not None,
        )
        with ExitStack() as stack:
            stack.callback(tracker.leave, loop)
            # Each item waits for the next, which shows whether it is the last. The next one's copy
            # to the device thus begins just before this one is yielded.
            items = defer_error(self._start(work, transfer, stack))
            for outcome, following in pairwise(chain(items, [None])):
                item: Any = raise_deferred(outcome)
                batch = transfer.receive(item.content) if transfer else with_tensors(item.content)
                if work.defers_transform:
                    batch = work.collate_fn._destination.finish(batch, item.seeds)
                advance(loop, self._feed.merge(loop.position, item.worker, item.position, workers))
                if following is None:
                    tracker.finish(loop, self._feed.others_go_on(loop.position))
                yield batch
            tracker.finish(loop)  # It may have had no batches.

    def _start(self, work: Work, transfer: Transfer | None, stack: ExitStack) -> Iterator[Item]:
        """Set the jobs going, until `stack` is closed, and send each item that they give."""
        setup = gpu.thread_setup(transfer.device if transfer else None)
        if self._workers:
            # One thread copies the workers' batches into pinned memory.
            pool = ThreadPool(1 if transfer and self._threads != 0 else 0, setup)
            items = work.in_workers(self._prefetch, stack)
            stack.callback(pool.close)
            if transfer:
                stage = partial(Item.mapped, change=transfer.stage)
                items = pool.map(stage, zip(items), 1) if pool.width else map(stage, items)
        else:
            if self._threads is None:  # Another loop may be open on the same dataset.
                pool = ThreadPool(default_threads(self.dataset), setup, indexed.take_turns)
            else:
                pool = ThreadPool(self._threads, setup)
            stack.callback(pool.close)
            items = work.in_threads(pool, self._prefetch, transfer)
        return map(Item.mapped, items, repeat(transfer.send)) if transfer else items


def _check_sampler(sampler: Any, dataset: Any, shuffle: bool) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            f"A sampler needs a map-style dataset, but a {type(dataset).__name__} has its own "
            "order. Use a TFRecordDataset, or a ConcatDataset of several."
        )
    if shuffle:
        raise ValueError("A sampler decides the order. Leave out shuffle=True.")
    if not isinstance(sampler, Iterable):
        raise TypeError(f"A sampler must give indices when it is iterated, not be {sampler!r:.60}.")


def _map_style_feed(
    dataset: Any, batching: Batching, given: Schema | None, shuffle: bool, seed: int
) -> Feed:
    """Return the feed of a map-style dataset, or of a mixture that has only those at any depth."""
    if not isinstance(dataset, IterableDataset):
        return DatasetFeed(batching, given, dataset, bool(shuffle), seed)
    if not isinstance(dataset, Mixture):
        raise TypeError("A Loader cannot shard or resume this iterable. Use a DataLoader.")
    if seed:
        raise ValueError("Give seed to the Mixture.")
    if dataset._is_map_style:
        return BlendFeed(batching, given, dataset._mixing, is_shared=True)
    singles = batching._replace(size=None, drop_last=False)
    return dataset._feed(batching.size, batching.drop_last, outer=singles)
