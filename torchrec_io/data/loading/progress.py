"""Tracks a Loader's epoch, and its position in that epoch."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

LoopState = Literal["running", "finished", "left after one batch", "left later"]

# So many early exits from one epoch are no accident, so they get a warning.
_EXIT_LIMITS = {"left after one batch": 5, "left later": 2}


@dataclass
class Loop:
    """The progress of one iterator over a Loader."""

    epoch: int
    position: Any
    previous_iterator: "Loop | None"
    """The iterator whose position `state_dict` reported when this one began."""
    batches: int = 0
    state: LoopState = "running"

    @property
    def is_peek(self) -> bool:
        """Whether this is a short look, like `next(iter(loader))`, in or after a longer loop."""
        previous = self.previous_iterator
        if previous is None or self.batches > previous.batches:
            return False
        if previous.state == "running":
            return self.batches == 1 or self.state != "running"
        return self.batches == 1 and self.state != "running"


class EpochTracker:
    """A Loader's epoch and position. Positions come from its feed; None is an epoch's start."""

    def __init__(self) -> None:
        self._has_warned = False
        self._go_to(0, None)

    def _go_to(self, epoch: int, position: Any) -> None:
        self.epoch, self._start = epoch, position  # Each new loop begins here.
        self._latest: Loop | None = None  # The last loop to receive a batch.
        self._exits: Counter[LoopState] = Counter()
        self._finished_epoch: int | None = None  # Set by loading a state from an epoch's end.
        self._skip_next_loop = False
        self._last_step: Loop | None = None  # Is at its last batch, though other ranks go on.

    def _active(self) -> Loop | None:
        """Return the loop whose position is saved: the latest, unless that is a peek."""
        latest = self._latest
        return latest.previous_iterator if latest and latest.is_peek else latest

    def resume_point(self) -> tuple[int, Any]:
        """Return the epoch and position to save, which follow the active loop's last batch."""
        if active := self._active() or self._last_step:
            return active.epoch, active.position
        return self.epoch, self._start

    def set_epoch(self, epoch: int) -> None:
        self._exits.clear()
        self._last_step = None
        # After a resume from an epoch's last batch, setting that epoch gives an empty loop.
        self._skip_next_loop = epoch == self._finished_epoch
        if epoch not in (self.epoch, self._finished_epoch):
            self._go_to(epoch, None)

    def load(self, epoch: int, position: Any) -> None:
        self._go_to(epoch, position)
        self._finished_epoch = epoch - 1 if position is None else None

    def begin(self) -> Loop | None:
        """Start a loop, or return None if the epoch that was set has no batches left."""
        if self._skip_next_loop:
            self._finished_epoch, self._skip_next_loop = None, False
            return None
        repeats = any(count >= _EXIT_LIMITS[state] for state, count in self._exits.items())
        if repeats and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This Loader has been left early in epoch {self.epoch} several times, and gives "
                "the same batches each time. To go on where you stopped, keep one iter(loader). "
                "For a new order, call loader.set_epoch(n) before each loop; if you want the same "
                "batches, call it with the same n.",
                stacklevel=3,
            )
        if previous := self._active():
            previous.previous_iterator = None  # Otherwise all earlier loops would stay in memory.
        return Loop(self.epoch, self._start, previous)

    def advance(self, loop: Loop, position: Any) -> None:
        """Record that `loop` has received the batch that ends at `position`."""
        loop.position = position
        loop.batches += 1
        if loop.epoch == self.epoch:
            self._latest = loop
            if loop.batches > 1:
                self._finished_epoch = None

    def finish(self, loop: Loop, others_go_on: bool = False) -> None:
        """Record that `loop` has received all its batches, and move on to the next epoch.

        If other ranks may have a step left, a state stays in this epoch until the loop has ended.
        """
        if loop.state == "running" and loop.epoch == self.epoch:
            self._go_to(self.epoch + 1, None)
        if loop.epoch + 1 == self.epoch:
            self._last_step = loop if others_go_on else None
        loop.state = "finished"

    def leave(self, loop: Loop) -> None:
        """Record that the iterator of `loop` is closed, and count an early exit."""
        if loop.state != "running":
            return
        loop.state = "left after one batch" if loop.batches == 1 else "left later"
        is_nested = loop.previous_iterator and loop.previous_iterator.state == "running"
        if loop.batches and loop.epoch == self.epoch and not is_nested:
            self._exits[loop.state] += 1
