"""The one protocol between data and whatever loads it.

A `Feed` starts a `Plan`, which says what comes next and is quick about it. The plan's `Job`s do
the work, on any thread and several at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ...features.columns import Picks
from ...features.seeds import Seeds, lazy_seeds
from ...plan.sharding import Balance, Share
from ...plan.state import Pass
from ...storage.threads import Executor
from ..batch.samples import Samples, pick
from ..ranks import Ranks

_T = TypeVar("_T")

Read: TypeAlias = Callable[[Any, Seeds, Allocate], Samples]


class Batching(NamedTuple):
    """How samples are cut into batches, and how those are shared among the ranks."""

    size: int | None
    drop_last: bool
    ranks: Ranks
    balance: Balance

    def share(self) -> Share:
        return Share(*self.ranks.resolve(), self.size or 1, self.balance, self.drop_last)

    def is_item(self, count: int) -> bool:
        """Whether so many samples, if no more are left, make a batch or a single sample."""
        return count == self.size or (count > 0 and not self.drop_last)


@dataclass(eq=False, slots=True)
class Job:
    """Some samples to read, check and decode: a batch, or a block of single samples."""

    source: Read
    selection: Any
    """What `source` is to read: indices, records, or picks from other jobs."""
    seeds: Seeds
    """Per-sample seeds. The last one seeds the batch."""

    def run(self, allocate: Allocate) -> Samples:
        """Do the job. A sample is transformed when it is taken from the result."""
        return self.source(self.selection, self.seeds, allocate)


def joined(jobs: list[Job], picks: Picks) -> Job:
    """Return a job that does several, and gives the picked samples of them."""

    def read(jobs: list[Job], seeds: Seeds, allocate: Allocate) -> Samples:
        return pick([job.run(memory.empty) for job in jobs], picks, allocate)

    return Job(read, jobs, lazy_seeds(_picked_seeds, [job.seeds for job in jobs], picks))


def _picked_seeds(parts: list[Seeds], picks: Picks) -> Array:
    arrays = [seeds() for seeds in parts]
    firsts = np.cumsum([0, *map(len, arrays)])
    return np.concatenate(arrays)[firsts[picks.parts] + picks.rows]  # type: ignore[no-any-return]


Jobs: TypeAlias = Iterator[tuple[Job, Sequence[Any]]]
"""Each job, with the position after each of its items: nested tuples or lists of numbers."""


class Plan(ABC):
    """One worker's order for an epoch. An item is a batch or, without a size, one sample."""

    tries = 0
    """How often chance may have decided whether there is a sample, as for each filtered record."""

    @abstractmethod
    def advance(self) -> Any:
        """Add the next item to the coming job. Return the position after it, or None at the end."""

    @abstractmethod
    def is_full(self) -> bool:
        """Whether the coming job has enough: one batch, or a block of single samples."""

    @abstractmethod
    def cut(self) -> Job:
        """Return the job for what was added since the last call."""

    def jobs(self, turn: int | None = None) -> Jobs:
        """Yield the jobs that are left. None reaches over a multiple of `turn` items."""
        positions: list[Any] = []
        for items, position in enumerate(iter(self.advance, None), 1):
            positions.append(position)
            if self.is_full() or (turn and items % turn == 0):
                yield self.cut(), positions
                positions = []
        if positions:
            yield self.cut(), positions


Blocks: TypeAlias = Iterator[tuple[Any, Sequence[Any], range]]
"""For each block: a table of samples, the position after each row, and the block's rows in it.

Blocks of one table, which is one object, follow without a gap. A generator may return its `tries`.
"""
Parts: TypeAlias = list[tuple[Any, Any]]
"""Tables, each with some of its rows."""


class BlockPlan(Plan):
    """Cuts blocks into items, of so many rows as `batching` says."""

    def __init__(self, blocks: Blocks, batching: Batching, job_of: Callable[[Parts], Job]) -> None:
        self._blocks, self._batching, self._job_of = blocks, batching, job_of
        self._table, self._block = None, range(0)
        self._positions: Sequence[Any] = ()
        self._first = self._next = 0  # The table's rows that were added since the last cut.
        self._parts: Parts = []  # Those of earlier tables.

    def advance(self) -> Any:
        left = wanted = self._batching.size or 1
        while left and (self._next < self._block.stop or self._next_block()):
            taken = min(left, self._block.stop - self._next)
            self._next += taken
            left -= taken
        return self._positions[self._next - 1] if self._batching.is_item(wanted - left) else None

    def is_full(self) -> bool:
        has_block = self._next - self._first >= len(self._block)
        ends_table = self._next == len(self._positions)
        return bool(self._batching.size) or has_block or ends_table

    def cut(self) -> Job:
        self._set_aside()
        parts, self._parts = self._parts, []
        return self._job_of(parts)

    def jobs(self, turn: int | None = None) -> Jobs:
        if self._batching.size or turn:
            return super().jobs(turn)
        return starmap(self._whole, self._blocks)  # Much quicker than a row at a time.

    def _whole(self, table: Any, positions: Sequence[Any], block: range) -> tuple[Job, Any]:
        rows = slice(block.start, block.stop)
        return self._job_of([(table, rows)]), positions[rows]

    def _set_aside(self) -> None:
        if self._first < self._next:
            self._parts.append((self._table, slice(self._first, self._next)))
            self._first = self._next

    def _next_block(self) -> bool:
        try:
            table, self._positions, self._block = next(self._blocks)
        except StopIteration as end:
            self.tries += end.value or 0  # What the generator returned.
            return False
        if table is not self._table:
            self._set_aside()
            self._table = table
            self._first = self._next = self._block.start
        return True


@dataclass
class Feed(ABC):
    """Data, with its order, its sharding and its batch size."""

    batching: Batching

    @property
    def batch_size(self) -> int | None:
        return self.batching.size

    @property
    def share(self) -> Share:
        """This rank's part in a pass, by the ranks as they are now."""
        return self.batching.share()

    @abstractmethod
    def length(self, workers: int) -> int:
        """Return this rank's items in an epoch, or raise TypeError."""

    @abstractmethod
    def layout(self, workers: int) -> dict[str, Any]:
        """Return the settings that a saved position depends on, as JSON-safe values."""

    @abstractmethod
    def plan(self, this: Pass, position: Any, executor: Executor) -> Plan:
        """Begin a worker's pass at a position, where None is the start."""

    def jobs(self, this: Pass, position: Any, executor: Executor) -> Jobs:
        """Yield a plan's jobs. It begins on the thread that asks for the first."""
        yield from self.plan(this, position, executor).jobs()

    def others_go_on(self, position: Any) -> bool:
        """Whether another rank may have a step left, after this rank's last, at `position`."""
        return self.share.is_uneven

    def split(self, position: Any, workers: int) -> list[tuple[int, Any]]:
        """From a Loader's position, return each worker and its position, in the order they go.

        By default a Loader's position is whose turn it is, and the position of each.
        """
        first, places = position or (0, [None] * workers)
        return [(worker, places[worker]) for worker in (*range(first, workers), *range(first))]

    def merge(self, position: Any, worker: int, place: Any, workers: int) -> Any:
        """Return a Loader's position after an item that left `worker` at `place`."""
        places = list(position[1]) if position else [None] * workers
        places[worker] = place
        return (worker + 1) % workers, places

    def on_this_rank(self, passes: list[Pass], turn: int, positions: list[Any]) -> Any:
        """Given whose turn it is and each worker's position on another rank, return this rank's.

        Trainers save only one rank's. The others read other records, but as many items.
        """
        return turn, [position and self.as_counts(position) for position in positions]

    def as_counts(self, position: Any) -> Any:
        """Return a position as counts of items, which are the same on all ranks. Reads nothing."""
        return position

    def stays_in_step(self) -> bool:
        """Whether every rank has the same number of items."""
        return self.batching.balance != "none"


def defer_error(items: Iterable[_T]) -> Iterator[_T | Exception]:
    """Yield the items and then, as one more, any error that ends them.

    Whatever reads ahead uses this, so that the good items before an error still arrive.
    """
    try:
        yield from items
    except Exception as error:
        yield error


def raise_deferred(item: _T | Exception) -> _T:
    """Return an item from `defer_error`, or raise it if it is the error."""
    if isinstance(item, Exception):
        raise item
    return item
