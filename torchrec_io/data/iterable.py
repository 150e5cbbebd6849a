"""What TFRecordStream and Mixture share: epochs, and an iterator whose place can be saved."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from torch.utils.data import IterableDataset, get_worker_info

from .epochs import Epochs, Pass

STATE_VERSION = 1

Job: TypeAlias = Callable[[], Any]
Steps: TypeAlias = Iterator[tuple[Job, Any]]
"""For each item, what makes it, which any thread may call, and the position after it.

A position is nested tuples of numbers, and may come back from JSON as lists. None is the start.
"""


class Stream(IterableDataset[Any], ABC):
    batch_size: int | None

    def __init__(self) -> None:
        self._epochs = Epochs()

    def set_epoch(self, epoch: int) -> None:
        """Fix the order of the passes that follow. Call it on every rank, before each epoch."""
        self._epochs.set(operator.index(epoch))

    def __iter__(self) -> "StreamIterator":
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return StreamIterator(self, self._epochs.begin(worker, workers))

    def __bool__(self) -> bool:
        return True  # Otherwise `if stream:` would ask for a length that may not be known.

    def _refuse_own_iter(self, user: str) -> None:
        if type(self).__iter__ is not Stream.__iter__:
            raise TypeError(
                f"{user} would bypass {type(self).__name__}.__iter__. "
                "Use transform=, or a DataLoader."
            )

    @abstractmethod
    def _steps(self, this: Pass, position: Any) -> Steps: ...

    @abstractmethod
    def _layout(self, workers: int) -> dict[str, Any]:
        """All that a position means nothing without, as JSON-safe values."""


class StreamIterator(Iterator[Any]):
    """torchdata's StatefulDataLoader saves and restores this, in each worker."""

    def __init__(self, stream: Stream, this: Pass) -> None:
        self._stream, self._pass = stream, this
        self._steps: Steps | None = None
        self._position: Any = None
        self._layout: dict[str, Any] | None = None

    def __next__(self) -> Any:
        if self._steps is None:
            self._steps = self._stream._steps(self._pass, self._position)
        job, position = next(self._steps)
        item = job()
        self._position = position
        return item

    def _current_layout(self) -> dict[str, Any]:
        if self._layout is None:
            _, _, worker, workers = self._pass
            self._layout = {**self._stream._layout(workers), "worker": worker}
        return dict(self._layout)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "layout": self._current_layout(),
            "epoch": self._pass.epoch,
            "repeat": self._pass.repeat,
            "position": self._position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state)
        epoch = self._stream._epochs.get()
        if epoch is not None and epoch > state["epoch"]:
            return  # Saved at the end of an epoch, and the loop has moved on to the next.
        check_layout(state["layout"], self._current_layout())
        self._pass = self._pass._replace(epoch=state["epoch"], repeat=state["repeat"])
        self._stream._epochs.count(self._pass)
        self._steps, self._position = None, state["position"]


def check_version(state: Mapping[str, Any]) -> None:
    if "version" not in state or "layout" not in state:
        raise ValueError("This is not a state that torchrec_io saved.")
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"This state has version {state['version']}. Upgrade torchrec_io to load it."
        )


def check_layout(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if saved.get("data") != now["data"]:
        raise ValueError("This state was saved from other data, so it cannot be resumed here.")
    if changes := [f"{k}={saved.get(k)}, not {v}" for k, v in now.items() if saved.get(k) != v]:
        advice = "Resume with the same settings."
        if "rank" in now:
            advice += " In the middle of a stream, each rank saves and loads its own state."
        raise ValueError(f"This state was saved with {'; '.join(changes)}. {advice}")
