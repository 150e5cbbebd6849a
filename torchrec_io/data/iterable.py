"""What TFRecordStream and Mixture share: epochs, and an iterator whose place can be saved."""

import ctypes
import multiprocessing
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ..codec import memory
from ..features.calls import this_thread
from ..plan import order
from ..plan import state as states
from ..plan.state import Pass
from ..storage.threads import Executor
from .batch.batcher import batch_for_main_process
from .batch.rows import Row, release_block
from .batch.samples import Samples
from .compat import accelerate
from .loading.job import Batching, Feed, Jobs
from .transfer.workers import allocator

_SLOTS = 255
# The columns of row 0: the number of `set` calls, and the epoch that the last one gave.
_CALLS, _EPOCH = 0, 1
# The columns of a worker's row: its count of passes, the id of the pass that it is on, whether
# that began with no epoch set, and otherwise the epoch that it began in.
_PASSES, _PASS_ID, _BEGAN_UNSET, _BEGAN_IN = range(4)


class Stream(IterableDataset[Any], ABC):
    """The base class of our iterable datasets."""

    batch_size: int | None
    _batching: Batching | None
    """What a mixture's map-style members follow. None for a mixture that has only such members."""
    _inherited_turn: int | None = None

    def __init__(self) -> None:
        self._epochs = Epochs()

    def set_epoch(self, epoch: int) -> None:
        """Fix the order of the passes that follow. Call it on every rank, before each epoch."""
        self._epochs.set(operator.index(epoch))

    def __iter__(self) -> "StreamIterator":
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        turn = (accelerate.items_per_worker_turn() or self._inherited_turn) if workers > 1 else None
        return StreamIterator(self, self._epochs.begin(worker, workers), turn)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see who started it.
        return {**vars(self), "_inherited_turn": accelerate.items_per_worker_turn()}

    def __bool__(self) -> bool:
        return True  # Otherwise `if stream:` would ask for a length that may not be known.

    def _refuse_own_iter(self, user: str) -> None:
        if type(self).__iter__ is not Stream.__iter__:
            raise TypeError(
                f"{user} would bypass {type(self).__name__}.__iter__. "
                "Use transform=, or a DataLoader."
            )

    def __len__(self) -> int:
        """The number of samples or batches that this rank gets. Never starts a scan."""
        return self._feed().length(1)

    @abstractmethod
    def _feed(self, batch_size: int | None = None, drop_last: bool = False) -> Feed:
        """Return the stream as it is or, if it yields samples, in batches of this size."""


class StreamIterator(Iterator[Any]):
    """One worker's pass over a stream. torchdata's StatefulDataLoader saves and restores it."""

    def __init__(self, stream: Stream, this: Pass, turn: int | None) -> None:
        """With `turn`, workers follow one plan, and take so many of its items in turn."""
        self._epochs, self._feed, self._pass = stream._epochs, stream._feed(), this
        self._turn = turn
        self._layout: dict[str, Any] | None = None
        self._go_to(None)

    def _go_to(self, position: Any) -> None:
        self._pid = os.getpid()
        self._last: tuple[Sequence[Any], int] = [position], 0  # Only looked up to be saved.
        self._jobs: Jobs | None = None
        self._samples: Samples = ()
        self._row = self._count = 0
        self._handed_out: list[Row] = []

    def __next__(self) -> Any:
        if self._row == self._count:
            self._next_job()
        row = self._row
        self._row += 1
        if self._feed.batch_size:
            item = batch_for_main_process(self._job.run(allocator()))
            this_thread.streamed = self._job.seeds, -1
        else:
            item, this_thread.streamed = self._samples[row], (self._job.seeds, row)
            if type(item) is Row:
                self._handed_out.append(item)
        self._last = self._positions, row
        return item

    @property
    def _position(self) -> Any:
        positions, row = self._last
        return positions[row]

    def _next_job(self) -> None:
        self._samples = ()
        release_block(self._handed_out)
        self._handed_out = []
        if self._pid != os.getpid():  # The reads that were under way belong to the parent.
            self._go_to(self._position)
        if self._jobs is None:
            self._jobs = _jobs(self._feed, self._pass, self._position, self._turn)
        jobs, self._jobs = self._jobs, iter(())  # Going on after an error would lose a block.
        self._job, self._positions = next(jobs)
        if not self._feed.batch_size:
            self._samples = self._job.run(memory.empty)
        self._jobs, self._row, self._count = jobs, 0, len(self._positions)

    def _current_layout(self) -> dict[str, Any]:
        if self._layout is None:
            self._layout = {**self._feed.layout(self._pass.workers), "worker": self._pass.worker}
        return self._layout | ({"turn": self._turn} if self._turn else {})

    def state_dict(self) -> dict[str, Any]:
        state = states.to_state(self._current_layout(), self._pass.epoch, self._position)
        return state | {"repeat": self._pass.repeat}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, ranks, position = states.from_state(state)
        if (current := self._epochs.get()) is not None and current > epoch:
            return  # Saved at the end of an epoch, and the loop has moved on to the next.
        if position is not None:  # It belongs to the way in which it was planned.
            self._turn = state["layout"].get("turn")
        states.check_layout(state["layout"], layout := self._current_layout(), position)
        self._pass = self._pass._replace(epoch=epoch, repeat=state["repeat"])
        self._epochs.count(self._pass)
        if position is not None and ranks != states.ranks_of(layout):
            planned = _planned(self._pass, self._turn)
            _, (position,) = self._feed.on_this_rank([planned], 0, [position])
        self._go_to(position)


def _planned(this: Pass, turn: int | None) -> Pass:
    """Return the pass to plan. Workers that take turns all follow the plan of a single one."""
    return this._replace(worker=0, workers=1) if turn else this


def _jobs(feed: Feed, this: Pass, position: Any, turn: int | None) -> Jobs:
    """Yield a worker's jobs. Other workers' turns are never decoded. Ending this stops retries."""
    executor = Executor()
    # A state is saved after one of this worker's turns.
    done = 0 if position is None else (this.worker + 1) * (turn or 0)
    try:
        for job, positions in feed.plan(_planned(this, turn), position, executor).jobs(turn):
            if not turn or done // turn % this.workers == this.worker:
                yield job, positions
            done += len(positions)
    finally:
        executor.stopped.is_set = True


class Epochs:
    """A shared table: row 0 is for `set_epoch`, and each worker has a row of its own."""

    def __init__(self) -> None:
        self._share(bytes((1 + _SLOTS) * 4 * 8))
        self._begun = 0

    def _share(self, content: bytes) -> None:
        # A shared tensor would hold a descriptor for each stream. These arrays lie in one heap.
        self._cells, self._owner = multiprocessing.RawArray("B", len(content)), os.getpid()
        ctypes.memmove(self._cells, content, len(content))

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is being spawned shares the table. Any other copy gets one of its own.
        return vars(self) | ({} if get_spawning_popen() else {"_cells": bytes(self._cells)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_cells"], bytes):
            self._share(state["_cells"])

    def _rows(self) -> Any:
        # Ranks that were forked or spawned from one parent must not share an epoch.
        if self._owner != os.getpid() and get_worker_info() is None:
            self._share(bytes(self._cells))
        return np.frombuffer(self._cells, np.int64).reshape(-1, 4)

    def _row_of(self, worker: int) -> Any:
        return self._rows()[1 + worker % _SLOTS]

    @property
    def calls(self) -> int:
        return int(self._rows()[0, _CALLS])

    def get(self) -> int | None:
        return int(self._rows()[0, _EPOCH]) if self.calls else None

    def set(self, epoch: int) -> None:
        self._rows()[0, _EPOCH] = epoch
        self._rows()[0, _CALLS] += 1

    def begin(self, worker: int, workers: int) -> Pass:
        """Start a worker's pass. Until an epoch is set, passes are counted instead."""
        epoch = self._agree(worker) if workers > 1 else self.get()
        if epoch is not None:
            return Pass(epoch, 0, worker, workers)
        this = Pass(0, int(self._row_of(worker)[_PASSES]), worker, workers)
        self.count(this)
        return this

    def count(self, this: Pass) -> None:
        self._row_of(this.worker)[_PASSES] = this.repeat + 1

    def _agree(self, worker: int) -> int | None:
        """Take the epoch of the worker that began this pass first.

        Otherwise a `set` while workers are starting would have them split two different orders.
        """
        # A DataLoader's workers are numbered consecutively among their parent's processes.
        number = getattr(multiprocessing.current_process(), "_identity", ())[-1:]
        parent = getattr(multiprocessing.parent_process(), "pid", None)
        if not number:
            return self.get()
        self._begun += 1
        this_pass = order.hash64(parent, number[0] - worker, self._begun) >> 1  # To fit an int64.

        def choices() -> list[tuple[int, int]]:
            rows = self._rows()[1:].tolist()
            return list({(is_unset, epoch) for _, on, is_unset, epoch in rows if on == this_pass})

        epoch = self.get()
        own = (True, 0) if epoch is None else (False, epoch)
        is_unset, epoch = next(iter(choices()), own)
        row = self._row_of(worker)
        row[_PASS_ID] = 0  # So that nobody takes the last pass's epoch for this one's.
        row[_BEGAN_UNSET], row[_BEGAN_IN] = is_unset, epoch
        row[_PASS_ID] = this_pass
        if len(choices()) > 1:
            raise RuntimeError("Call set_epoch before iterating, not while workers are starting.")
        return None if is_unset else epoch
