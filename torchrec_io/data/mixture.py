"""Drawing from several streams."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal

import numpy as np

from ..features.keys import hashed
from ..plan import order
from .epochs import Pass
from .iterable import Steps, Stream

_DRAWS = 1024


class Mixture(Stream):
    """Takes each item from one of several streams, chosen at random by weight.

    Each stream shuffles and shards by its own settings. All ranks make the same choices, so they
    stay in step if their streams do.

    Args:
        streams: Streams or mixtures. Either all yield samples, or all yield batches.
        weights: A positive number for each.
        seed: With the epoch, decides the choices.
        stop: "longest" goes on until all have ended, and so gives every record once. "shortest"
            ends when a stream that is chosen has run out. "never" starts that one again.

    Example:
        >>> parts = [tio.TFRecordStream("train.tfrecord", bytes, shuffle=True) for _ in range(2)]
        >>> sum(1 for _ in tio.Mixture(parts, [3, 1]))
        20
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        weights: Sequence[float],
        *,
        seed: int = 0,
        stop: Literal["longest", "shortest", "never"] = "longest",
    ) -> None:
        super().__init__()
        self._streams, self._weights = list(streams), [float(weight) for weight in weights]
        self._seed, self._stop = operator.index(seed), stop
        if not all(isinstance(stream, Stream) for stream in self._streams):
            raise TypeError("A Mixture takes TFRecordStreams, or other Mixtures.")
        for stream in self._streams:
            stream._refuse_own_iter("A Mixture")
        if not self._streams or len(self._weights) != len(self._streams):
            raise ValueError(
                f"{len(self._streams)} streams cannot have {len(self._weights)} weights."
            )
        if not all(0 < weight < math.inf for weight in self._weights):
            raise ValueError(f"Weights must be positive, not {self._weights}.")
        if stop not in ("longest", "shortest", "never"):
            raise ValueError(f'stop must be "longest", "shortest" or "never", not {stop!r}.')
        if len({stream.batch_size is None for stream in self._streams}) > 1:
            raise ValueError("Give batch_size to all of a Mixture's streams, or to none.")
        self.batch_size = self._streams[0].batch_size

    def __len__(self) -> int:
        if self._stop != "longest":
            raise TypeError(f'A Mixture with stop="{self._stop}" has no fixed length.')
        return sum(len(stream) for stream in self._streams)  # type: ignore[arg-type, misc]

    def _layout(self, workers: int) -> dict[str, Any]:
        layouts = [stream._layout(workers) for stream in self._streams]
        return {
            "data": [layout.pop("data") for layout in layouts],
            "rank": layouts[0]["rank"],
            "streams": layouts,
            "weights": self._weights,
            "seed": self._seed,
            "stop": self._stop,
        }

    def _draws(self, this: Pass, first: int) -> Iterator[float]:
        key = order.key("mixture", self._seed, this.epoch, this.worker)
        for start in count(first, _DRAWS):
            bits = hashed(np.arange(start, start + _DRAWS), key)
            yield from ((bits >> np.uint64(11)) / 2**53).tolist()

    def _open(self, number: int, this: Pass, lap: int, position: Any) -> Steps:
        # Each lap is an epoch of its own to the stream, so it has a new order.
        epoch = order.key("lap", this.epoch, lap) if lap else this.epoch
        return self._streams[number]._steps(this._replace(epoch=epoch), position)

    def _steps(self, this: Pass, position: Any) -> Steps:
        # A stream's place is its lap and its position there, or None once it has ended.
        drawn, saved = position or (0, [(0, None)] * len(self._streams))
        places = list(saved)
        sources = {n: self._open(n, this, *place) for n, place in enumerate(places) if place}
        for draw in self._draws(this, drawn):
            if not sources:
                return
            drawn += 1
            number = self._choose(list(sources), draw)
            lap, at = places[number]
            step = next(sources[number], None)
            if step is None and self._stop == "never" and at is not None:
                lap += 1
                sources[number] = self._open(number, this, lap, None)
                step = next(sources[number], None)
            if step is not None:
                places[number] = lap, step[1]
                yield step[0], (drawn, tuple(places))
            elif self._stop == "shortest":
                return
            else:
                places[number] = None
                del sources[number]

    def _choose(self, numbers: list[int], draw: float) -> int:
        point = draw * math.fsum(self._weights[number] for number in numbers)
        for number in numbers:
            if (point := point - self._weights[number]) < 0:
                break
        return number
