"""Where a Loader stands in its epochs."""

import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# So many passes over the same batches are no accident.
_MAX_LOOPS_LEFT_EARLY, _MAX_PEEKS = 2, 5
_MAX_UNUSED = 2  # The batch that a trainer is working on, and the one that it has taken ahead.


@dataclass
class Loop:
    """One iteration of a Loader."""

    epoch: int
    position: Any
    rival: "Loop | None"
    """The loop that spoke for the Loader when this one began."""
    is_followed: bool
    """Whether a trainer counts which of its batches have been used."""
    batches: int = 0
    is_open: bool = True

    @property
    def is_peek(self) -> bool:
        """Whether it only had a look, in the middle of its rival or after it."""
        if self.rival is None or self.batches > self.rival.batches:
            return False
        if self.rival.is_open:
            return self.batches == 1 or not self.is_open
        return self.batches == 1 and not self.is_open


class Bookmark:
    """A Loader's epoch, and its place in that. A position of None is the start."""

    def __init__(self) -> None:
        self._go_to(0, None)
        self._has_warned = self._is_named = self.was_loaded = False
        self._count_used: Callable[[], int] | None = None
        self._handed_out = 0
        self._before: deque[tuple[int, Any]] = deque(maxlen=_MAX_UNUSED)  # The latest batches.

    def _go_to(self, epoch: int, position: Any) -> None:
        self.epoch, self._start = epoch, position  # Each loop begins here.
        self._latest: Loop | None = None
        self._left_early = self._peeks = 0
        self._spent: int | None = None  # The epoch that a loaded state had just finished.
        self._is_on_spent = False

    def _leader(self) -> Loop | None:
        return self._latest.rival if self._latest and self._latest.is_peek else self._latest

    @property
    def position(self) -> Any:
        return leader.position if (leader := self._leader()) else self._start

    @property
    def is_followed(self) -> bool:
        return self._count_used is not None

    def follow(self, count_used: Callable[[], int]) -> None:
        """Have a trainer say how many of the batches that it takes from now on it has used."""
        self._count_used, self._handed_out, self.was_loaded = count_used, 0, False
        self._before.clear()

    def place(self) -> tuple[int, Any]:
        """Return the epoch and the position after the last batch that was used."""
        unused = self._handed_out - self._count_used() if self._count_used else 0
        if unused > 0 and self._before:
            return self._before[-min(unused, len(self._before))]
        return self.epoch, self.position

    def end_epoch(self, repeat: bool) -> None:
        """Leave out the rest of an epoch that is partly used. One that was just named stays."""
        epoch, position = self.place()
        moves_on = position is not None and not (repeat or self._is_named)
        self._go_to(epoch + 1 if moves_on else epoch, None)
        self._before.clear()

    def set_epoch(self, epoch: int) -> None:
        self._left_early = self._peeks = 0
        self._is_named = True
        # Who saved on an epoch's last batch, and now names that epoch, wants the rest of it.
        self._is_on_spent = epoch == self._spent
        if epoch not in (self.epoch, self._spent):
            self._go_to(epoch, None)
            self._before.clear()

    def load(self, epoch: int, position: Any) -> None:
        self._go_to(epoch, position)
        self._spent = epoch - 1 if position is None else None
        self._is_named, self.was_loaded = False, True
        self._before.clear()

    def begin(self, is_followed: bool = False) -> Loop | None:
        """Start a loop, unless its epoch has nothing left."""
        if self._is_on_spent:
            self._spent, self._is_on_spent = None, False
            return None
        repeats = self._left_early >= _MAX_LOOPS_LEFT_EARLY or self._peeks >= _MAX_PEEKS
        if repeats and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This Loader has been left early in epoch {self.epoch} several times, and gives "
                "the same batches each time. To go on where you stopped, keep one iter(loader). "
                "For a new order, call loader.set_epoch(n) before each loop; if you want the same "
                "batches, call it with the same n.",
                stacklevel=3,
            )
        if rival := self._leader():
            rival.rival = None
        return Loop(self.epoch, self._start, rival, is_followed)

    def advance(self, loop: Loop, position: Any) -> None:
        """Note that a loop has received a batch."""
        if loop.is_followed:
            self._before.append((loop.epoch, loop.position))
            self._handed_out += 1
            self._is_named = False
        elif loop.batches:  # More than a peek, so it is this loop that counts.
            self._before.clear()
        loop.position = position
        loop.batches += 1
        if loop.epoch == self.epoch:
            self._latest = loop
            if loop.batches > 1:
                self._spent = None

    def finish(self, loop: Loop) -> None:
        """Note that a loop has had its whole epoch."""
        if loop.is_open and loop.epoch == self.epoch:
            self._go_to(self.epoch + 1, None)
        loop.is_open = False

    def leave(self, loop: Loop) -> None:
        is_nested = loop.rival is not None and loop.rival.is_open
        if loop.is_open and loop.epoch == self.epoch and not is_nested:
            if loop.batches == 1:
                self._peeks += 1
            elif loop.batches > 1:
                self._left_early += 1
        loop.is_open = False
