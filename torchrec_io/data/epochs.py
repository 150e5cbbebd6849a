"""A stream's epoch, in memory that its workers share."""

import multiprocessing
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..plan import order
from ..plan.state import Pass

_SLOTS = 255


class Epochs:
    """Row 0 is the number of `set` calls, and the epoch.

    Each worker has a row of its own: its count of passes, which pass it is on, and the epoch
    that it began that pass in: whether there was none, and which it was.
    """

    def __init__(self) -> None:
        self._cells = torch.zeros((1 + _SLOTS, 4), dtype=torch.int64, device="cpu")
        self._cells.share_memory_()
        self._owner, self._begun = os.getpid(), 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A plain pickle or a deep copy has unshared it.
        self._cells.share_memory_()

    def _rows(self) -> Any:
        # Ranks that were forked or spawned from one parent must not share an epoch.
        if self._owner != os.getpid() and get_worker_info() is None:
            self._cells, self._owner = self._cells.clone(), os.getpid()
            self._cells.share_memory_()
        return self._cells.numpy()

    @property
    def calls(self) -> int:
        return int(self._rows()[0, 0])

    def get(self) -> int | None:
        return int(self._rows()[0, 1]) if self.calls else None

    def set(self, epoch: int) -> None:
        self._rows()[0, 1] = epoch
        self._rows()[0, 0] += 1

    def begin(self, worker: int, workers: int) -> Pass:
        epoch = self._agree(worker) if workers > 1 else self.get()
        if epoch is not None:
            return Pass(epoch, 0, worker, workers)
        this = Pass(0, int(self._rows()[1 + worker % _SLOTS, 0]), worker, workers)
        self.count(this)
        return this

    def count(self, this: Pass) -> None:
        self._rows()[1 + this.worker % _SLOTS, 0] = this.repeat + 1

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
        this_pass = order.key(parent, number[0] - worker, self._begun) >> 1

        def choices() -> list[tuple[int, int]]:
            rows = self._rows()[1:].tolist()
            return list({(is_unset, epoch) for _, on, is_unset, epoch in rows if on == this_pass})

        epoch = self.get()
        own = (True, 0) if epoch is None else (False, epoch)
        is_unset, epoch = next(iter(choices()), own)
        row = self._rows()[1 + worker % _SLOTS]
        row[1] = 0  # So that nobody takes the last pass's epoch for this one's.
        row[2:] = is_unset, epoch
        row[1] = this_pass
        if len(choices()) > 1:
            raise RuntimeError("Call set_epoch before iterating, not while workers are starting.")
        return None if is_unset else epoch
