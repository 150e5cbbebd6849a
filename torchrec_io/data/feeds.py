"""What a Loader needs from either dataset: batches, each with the place after it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..codec.interface import Array
from ..plan import order
from ..plan.sharding import Balance, Share
from .dataset import TFRecordDataset
from .epochs import Pass
from .iterable import Job, Stream
from .ranks import Ranks
from .stream import TFRecordStream

Step = tuple[Job, Any]
_ORDER_AT_ONCE, _LOCATE_AT_ONCE = 1 << 14, 1 << 11


class Feed(ABC):
    """A pass is split into lanes, one for each worker process, that are read in turn."""

    is_batched: bool
    """Whether a job gives a finished batch or a single sample, rather than a list to collate."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """All that a position means nothing without."""

    @abstractmethod
    def lane(self, epoch: int, position: Any, lane: int) -> Iterator[Step]:
        """Yield each job of one lane, with a note for `advance`."""

    @abstractmethod
    def advance(self, position: Any, note: Any) -> Any:
        """Return the position after the loop has received the batch that came with `note`."""


class MapFeed(Feed):
    """A position is the number of samples that all ranks together have had."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        seed: int | None,
        drop_last: bool,
        ranks: Ranks,
        balance: Balance,
        lanes: int,
    ) -> None:
        """`seed` is None for no shuffling."""
        self._dataset, self._seed, self._ranks, self._lanes = dataset, seed, ranks, lanes
        self._options = batch_size or 1, balance, drop_last
        self.is_batched = batch_size is None
        self._data: str | None = None

    def _share(self) -> Share:
        rank, world_size = self._ranks.resolve()
        return Share(rank, world_size, *self._options)

    def __len__(self) -> int:
        share = self._share()
        whole, rest = divmod(len(self._dataset), share.batch_size * share.world_size)
        return whole + share.steps(rest)

    def layout(self) -> dict[str, Any]:
        self._data = self._data or f"{order.key(_identity(self._dataset)):016x}"
        return {"data": self._data, "shuffle": self._seed is not None, "seed": self._seed}

    def lane(self, epoch: int, position: Any, lane: int) -> Iterator[Step]:
        share, total, done = self._share(), len(self._dataset), position or 0
        stride, step = share.batch_size * share.world_size, 0
        at_once = self._lanes * max(1, _ORDER_AT_ONCE // share.batch_size)
        for block in share.positions(done, total, at_once):
            first = (lane - step) % self._lanes
            batches = block[first :: self._lanes]
            if self._seed is not None:
                key = order.key("order", self._seed, epoch)
                batches = order.permute(batches.ravel(), total, key).reshape(batches.shape)
            for i, job in enumerate(self._jobs(batches)):
                after = done + (step + first + i * self._lanes + 1) * stride
                yield job, min(after, total)
            step += len(block)

    def advance(self, position: Any, note: Any) -> Any:
        return note

    def _jobs(self, batches: Array) -> Iterator[Job]:
        dataset, size = self._dataset, batches.shape[1]
        if self.is_batched or type(dataset) is not TFRecordDataset:
            yield from (partial(self._fetch, indices) for indices in batches)
            return
        # Looking records up has a fixed cost, which small batches share.
        at_once = max(1, _LOCATE_AT_ONCE // size)
        for first in range(0, len(batches), at_once):
            records = dataset._reader.locate(batches[first : first + at_once].ravel())
            for start in range(0, len(records), size):
                yield partial(dataset._read, records[start : start + size])

    def _fetch(self, indices: Array) -> Any:
        dataset = self._dataset
        if self.is_batched:
            return dataset[int(indices[0])]
        if fetch := getattr(dataset, "__getitems__", None):
            return fetch(indices.tolist())
        return [dataset[index] for index in indices.tolist()]


def _identity(dataset: Any) -> object:
    if isinstance(dataset, TFRecordDataset):
        return dataset._identity()
    if isinstance(dataset, Subset):
        indices: Any = dataset.indices
        if not isinstance(indices, range):
            indices = hashlib.sha256(np.asarray(indices, "<i8").tobytes()).hexdigest()
        return _identity(dataset.dataset), indices
    if isinstance(dataset, ConcatDataset):
        return [_identity(part) for part in dataset.datasets]
    return len(dataset)


class StreamFeed(Feed):
    """A position is whose turn it is, and the position of each of the stream's workers."""

    def __init__(self, stream: Stream, batch_size: int | None, drop_last: bool, lanes: int) -> None:
        stream._refuse_own_iter("A Loader")
        if stream.batch_size is not None:
            if batch_size not in (None, stream.batch_size) or drop_last:
                raise ValueError(
                    "The stream batches by itself. Leave out batch_size and drop_last."
                )
            batch_size = None
        self.is_batched = batch_size is None
        if batch_size and isinstance(stream, TFRecordStream):
            stream, batch_size = stream._grouped(batch_size, drop_last), None
        self._stream, self._lanes = stream, lanes
        # What is left is a Mixture of samples, which are grouped here.
        self._batch_size, self._drop_last = batch_size, drop_last

    def __len__(self) -> int:
        length = len(self._stream)  # type: ignore[arg-type]
        if self._batch_size is None:
            return length
        if self._lanes > 1:
            raise TypeError("Each worker makes its own last batch, so the length is not known.")
        return length // self._batch_size if self._drop_last else -(-length // self._batch_size)

    def layout(self) -> dict[str, Any]:
        return self._stream._layout(self._lanes)

    def lane(self, epoch: int, position: Any, lane: int) -> Iterator[Step]:
        # A DataLoader always asks its first worker first, so that one takes over whoever is next.
        first, places = position or (0, [None] * self._lanes)
        worker = (first + lane) % self._lanes
        steps = self._stream._steps(Pass(epoch, 0, worker, self._lanes), places[worker])
        if self._batch_size is None:
            yield from ((job, (worker, after)) for job, after in steps)
            return
        while group := list(islice(steps, self._batch_size)):
            if len(group) == self._batch_size or not self._drop_last:
                yield partial(_run_all, [job for job, _ in group]), (worker, group[-1][1])

    def advance(self, position: Any, note: Any) -> Any:
        places = list(position[1]) if position else [None] * self._lanes
        worker, places[note[0]] = note
        return (worker + 1) % self._lanes, tuple(places)


def _run_all(jobs: list[Callable[[], Any]]) -> list[Any]:
    return [job() for job in jobs]
