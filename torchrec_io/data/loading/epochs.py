"""A stream's epoch, in memory that its workers share."""

import ctypes
import multiprocessing
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ...plan import order
from ...plan.state import Pass

_SLOTS = 255
# The columns of row 0: the number of `set` calls, and the epoch that the last one gave.
_CALLS, _EPOCH = 0, 1
# The columns of a worker's row: its count of passes, the id of the pass that it is on, whether
# that began with no epoch set, and otherwise the epoch that it began in.
_PASSES, _PASS_ID, _BEGAN_UNSET, _BEGAN_IN = range(4)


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
