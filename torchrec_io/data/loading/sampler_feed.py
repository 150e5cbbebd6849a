"""A map-style dataset as a feed, in the order of the user's sampler.

Every rank reads the sampler's whole order, a chunk at a time, so an endless sampler works too. A
position is how many items all ranks together have had, a checksum of the order so far, whether
more follow, and the rank if the sampler gives only one rank's share.
"""

import copy
import random
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from crc32c import crc32c
from torch.utils import data

from ...codec.interface import Allocate
from ...errors import warn
from ...features.seeds import Seeds, hash64, hashed, known_seeds
from ...plan.sharding import Share
from ...plan.state import Pass
from ...storage.threads import Executor
from ..batch.samples import Lazy, Samples, as_list
from .job import Job, Jobs
from .map_feed import DatasetFeed

_RANDOM = data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler
_INDICES_A_CHUNK, _BATCHES_A_CHUNK = 1 << 14, 1 << 8  # Saved checksums depend on these.


@dataclass
class SamplerFeed(DatasetFeed):
    """Shards a sampler's indices, or deals its whole batches to the ranks in turn."""

    sampler: Any
    gives_batches: bool

    def __post_init__(self) -> None:
        inner = getattr(self.sampler, "sampler", None)
        if self.gives_batches and type(self.sampler) is data.BatchSampler and _is_strided(inner):
            size, drop_last = self.sampler.batch_size, self.sampler.drop_last
            self.batching = self.batching._replace(size=size, drop_last=drop_last)
            self.sampler, self.gives_batches = inner, False
        elif self.gives_batches:  # Each of its batches is then one item to share out.
            self.batching = self.batching._replace(size=1)
        self._name, self._is_strided = type(self.sampler).__name__, _is_strided(self.sampler)
        self._sharder = next((s for s in _layers(self.sampler) if hasattr(s, "num_replicas")), None)
        self._checked: tuple[int, Any, _Order] | None = None  # An epoch, a position, and the rest.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checked": None}

    def without_sampler(self) -> "SamplerFeed":
        """Return a copy for the workers, which only read. A sampler need not be picklable."""
        clone = copy.copy(self)
        clone.sampler = clone._sharder = None
        return clone

    @property
    def share(self) -> Share:
        size, drop_last, _, balance = self.batching
        if self._sharder is None:
            return self.batching.share()
        ranks = (self.sampler.rank, self.sampler.num_replicas) if self._is_strided else (0, 1)
        return Share(ranks[0], ranks[1], size or 1, balance, drop_last)

    def length(self, workers: int) -> int:
        share = self.share
        total = self.sampler.total_size if self._is_strided else len(self.sampler)
        whole, rest = divmod(total, share.stride)
        return whole + bool(rest and self._own(share, rest))

    def layout(self, workers: int) -> dict[str, Any]:
        order = "batch_sampler" if self.gives_batches else "sampler"
        if self._is_strided:  # Its order follows from its settings, on any number of ranks.
            size, shuffle, seed = len(self.sampler.dataset), self.sampler.shuffle, self.sampler.seed
            order = f"DistributedSampler({size} indices, {shuffle=}, {seed=})"
        elif self._sharder is not None:
            order += f" of {self._sharder.num_replicas} ranks"
        return {"data": super().layout(workers)["data"], "order": order, "seed": self.seed}

    def others_go_on(self, position: Any) -> bool:
        return self.share.is_uneven and bool(position[2])

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        return [(0, position)] * workers

    def jobs(self, this: Pass, position: Any, executor: Executor) -> Jobs:
        # This is no generator, so that the user's sampler starts on the loop's thread.
        order, self._checked = self._order_from(this.epoch, position), None
        return self._own_jobs(order, this.epoch)

    def check(self, epoch: int, position: Any) -> None:
        """Raise unless a loaded position is in the sampler's order.

        The next loop goes on with that iterator, since a second one might give another order.
        """
        self._checked = epoch, position, self._order_from(epoch, position)

    def _order_from(self, epoch: int, position: Any) -> "_Order":
        if self._checked and self._checked[:2] == (epoch, position):
            return self._checked[2]
        before = _global_generators()
        order = _Order(self._items(epoch), self.gives_batches)
        if self.share.world_size > 1 and _global_generators() != before:
            warn(
                f"{self._name} draws from a global generator, so ranks that were not seeded alike "
                "get different orders, and lose samples. Have it draw from set_epoch's number."
            )
        if position is not None:
            count, checksum, _, rank = position
            order.skip(count)
            is_comparable = rank == self._rank and not self._is_strided
            if is_comparable and (order.count, order.checksum) != (count, checksum):
                raise ValueError(
                    f"This state was saved under another order than {self._name} now gives for "
                    f"epoch {epoch}. Make the sampler as before, or start an epoch anew."
                )
        return order

    @property
    def _rank(self) -> int | None:
        """The rank whose share the sampler gives, or None if its order is that of all ranks."""
        if self._sharder is None or self._is_strided:
            return None
        rank = getattr(self._sharder, "rank", None)
        return self.batching.share().rank if rank is None else int(rank)

    def _items(self, epoch: int) -> Any:
        """Return the sampler's order for an epoch. No generator of the user's is drawn from."""
        for layer in _layers(self.sampler):
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
        if self._is_strided:  # As one rank of one, it gives the padded order of them all.
            whole = copy.copy(self.sampler)
            whole.rank, whole.num_replicas, whole.num_samples = 0, 1, whole.total_size
            return whole
        if isinstance(self.sampler, torch.Tensor | np.ndarray):
            return self.sampler.tolist()
        items = _seeded(self.sampler, hash64("sampler", self.seed, epoch))
        # A batch is copied at once, since a sampler may fill the same list again.
        if self.gives_batches:
            return map(list, items)
        return items if self.batch_size else (i.copy() if type(i) is list else i for i in items)

    def _own(self, share: Share, count: int) -> range:
        """Return this rank's places among a step's items. One past their end is a repeat."""
        if self.gives_batches or self._is_strided:
            return share.in_turn(count)
        start, size = share.of(count)
        return range(start, start + size)

    def _own_jobs(self, order: "_Order", epoch: int) -> Jobs:
        share, rank = self.share, self._rank
        seed = hash64("sampled", self.seed, epoch, rank)
        while items := order.take(share.stride):
            if not (places := self._own(share, len(items))):
                return
            own = items[places.start : places.stop : places.step]
            own += [items[place % len(items)] for place in places[len(own) :]]
            # Seeds go by the place in the order, so an index that comes again gets another.
            numbers = order.count - len(items) + np.arange(places.start, places.stop, places.step)
            seeds = hashed(numbers, seed)
            if self.gives_batches:
                own, seeds = own[0], hashed(np.arange(len(own[0])), int(seeds[0]))
            position = [order.count, order.checksum, order.has_more, rank]
            yield Job(self.read, own, known_seeds(seeds)), [position]

    def read(self, selection: Any, seeds: Seeds, allocate: Allocate) -> Samples:
        try:
            samples = super().read(selection, seeds, allocate)
            return as_list(samples) if isinstance(samples, Lazy) else samples
        except IndexError as error:
            size = len(self.dataset) if isinstance(self.dataset, Sized) else None
            numbers = [int(i) for i in selection if isinstance(i, Integral | torch.Tensor)]
            if size is None or not (bad := [i for i in numbers if not -size <= i < size]):
                raise
            raise IndexError(
                f"{self._name} gave the index {bad[0]:,}, but the dataset has {size:,} samples."
            ) from error


class _Order:
    """A sampler's items, read a chunk ahead. `count` of them have been taken."""

    def __init__(self, items: Iterable[Any], are_batches: bool) -> None:
        self._chunk = _BATCHES_A_CHUNK if are_batches else _INDICES_A_CHUNK
        self._items, self._are_batches, self._checksums = iter(items), are_batches, [0]
        self._buffer: list[Any] = []
        self.count = self._at = 0
        self.take(0)

    @property
    def has_more(self) -> bool:
        return self._at < len(self._buffer)

    @property
    def checksum(self) -> int:
        """Stands for the items that were taken, and for the rest of their last chunk."""
        return self._checksums[-(-self.count // self._chunk)]

    def take(self, count: int) -> list[Any]:
        """Return the next items: fewer than `count` only at the end."""
        while len(self._buffer) - self._at <= count and (chunk := self._read_chunk()):
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        items = self._buffer[self._at : self._at + count]
        self._at, self.count = self._at + len(items), self.count + len(items)
        return items

    def skip(self, count: int) -> None:
        while self.count < count and self.take(min(count - self.count, self._chunk)):
            pass

    def _read_chunk(self) -> list[Any]:
        if chunk := list(islice(self._items, self._chunk)):
            flat = [*map(len, chunk), *chain(*chunk)] if self._are_batches else chunk
            try:
                content = np.array(flat, "<i8").tobytes()
            except (TypeError, ValueError, OverflowError):  # A dataset may take any keys.
                content = ascii(flat).encode()
            self._checksums.append(crc32c(content, self._checksums[-1]))
        return chunk


def _layers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler, and any that it wraps as a `BatchSampler` does."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _is_strided(sampler: Any) -> bool:
    """Whether this is torch's `DistributedSampler`: every n-th index of one order for all ranks."""
    return getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__


def _seeded(sampler: Any, seed: int) -> Any:
    """Return the sampler, or a copy in which torch's random ones have a generator of their own."""
    if isinstance(sampler, _RANDOM):
        given, sampler = sampler.generator, copy.copy(sampler)
        seed = hash64(seed, None if given is None else given.initial_seed())
        sampler.generator = torch.Generator().manual_seed(seed)
    elif any(isinstance(layer, _RANDOM) for layer in _layers(sampler)):
        sampler = copy.copy(sampler)
        sampler.sampler = _seeded(sampler.sampler, seed)
    return sampler


def _global_generators() -> object:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return torch_state, numpy_state[1].tobytes(), numpy_state[2], random.getstate()
