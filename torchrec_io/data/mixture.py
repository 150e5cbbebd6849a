"""Drawing from several streams."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from ..features.keys import hashed
from ..plan import order
from ..plan.state import Pass
from ..plan.windows import BLOCK_RECORDS
from ..storage.threads import Helpers
from .feed import Feed, Job, Plan, interleaved
from .iterable import Stream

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

    def _feed(self, batch_size: int | None = None, drop_last: bool = False) -> Feed:
        members = [stream._feed() for stream in self._streams]
        return _MixtureFeed(
            members,
            self._weights,
            self._seed,
            self._stop,
            batch_size or self.batch_size,
            batch_size or 1,
            drop_last,
        )


@dataclass
class _MixtureFeed(Feed):
    members: list[Feed]
    weights: list[float]
    seed: int
    stop: str
    batch_size: int | None
    draws_an_item: int
    """More than one where the members give samples, and the mixture batches them."""
    drop_last: bool

    def length(self, workers: int) -> int:
        if self.stop != "longest":
            raise TypeError(f'A Mixture with stop="{self.stop}" has no fixed length.')
        draws = sum(member.length(1) for member in self.members)
        if workers > 1 and self.batch_size and not self.members[0].batch_size:
            raise TypeError("Each worker makes its own last batch, so the length is not known.")
        whole, rest = divmod(draws, self.draws_an_item)
        return whole + 1 if rest and not self.drop_last else whole

    def layout(self, workers: int) -> dict[str, Any]:
        layouts = [member.layout(workers) for member in self.members]
        return {
            "data": [layout.pop("data") for layout in layouts],
            "rank": layouts[0]["rank"],
            "streams": layouts,
            "weights": self.weights,
            "seed": self.seed,
            "stop": self.stop,
        }

    def plan(self, this: Pass, position: Any, helpers: Helpers) -> Plan:
        return _MixturePlan(self, this, position, helpers)


class _Place(NamedTuple):
    """Where a member stands. One that has ended has None instead."""

    lap: int = 0
    position: Any = None


class _MixturePlan(Plan):
    """A position is the number of draws so far, and each member's place."""

    def __init__(self, feed: _MixtureFeed, this: Pass, position: Any, helpers: Helpers) -> None:
        self._feed, self._pass, self._helpers = feed, this, helpers
        self._drawn: int
        self._drawn, saved = position or (0, [_Place()] * len(feed.members))
        self._places = [place and _Place(*place) for place in saved]
        self._plans = {n: self._open(n, place) for n, place in enumerate(self._places) if place}
        self._total = math.fsum(feed.weights[number] for number in self._plans)
        self._draws = _draws(order.key("mixture", feed.seed, this.epoch, this.worker), self._drawn)
        self._picks: list[Plan] = []  # Whose each item of the coming job is.

    def advance(self) -> bool:
        wanted, count = self._feed.draws_an_item, 0
        while count < wanted and self._draw():
            count += 1
            self.position = self._drawn, tuple(self._places)
        return count == wanted or (count > 0 and not self._feed.drop_last)

    def is_full(self) -> bool:
        if self._feed.batch_size is not None or len(self._picks) >= BLOCK_RECORDS:
            return True
        return self._picks[-1].is_full()

    def cut(self) -> Job:
        picks, self._picks = self._picks, []
        numbers = {plan: number for number, plan in enumerate(dict.fromkeys(picks))}
        return interleaved([plan.cut() for plan in numbers], [numbers[plan] for plan in picks])

    def _open(self, number: int, place: _Place) -> Plan:
        # Each lap is an epoch of its own to the member, so it has a new order.
        this = self._pass
        epoch = order.key("lap", this.epoch, place.lap) if place.lap else this.epoch
        this = this._replace(epoch=epoch, salt=order.key(this.salt, self._feed.seed, number))
        return self._feed.members[number].plan(this, place.position, self._helpers)

    def _draw(self) -> bool:
        """Add one member's next item, unless the mixture has ended."""
        while self._plans:
            self._drawn += 1
            number = self._choose(next(self._draws))
            plan, (lap, position) = self._plans[number], self._places[number]
            has_item = plan.advance()
            if not has_item and self._feed.stop == "never" and position is not None:
                lap += 1
                plan = self._plans[number] = self._open(number, _Place(lap))
                has_item = plan.advance()
            if has_item:
                self._places[number] = _Place(lap, plan.position)
                self._picks.append(plan)
                return True
            self._places[number] = None
            del self._plans[number]
            if self._feed.stop == "shortest":
                self._plans.clear()
            self._total = math.fsum(self._feed.weights[number] for number in self._plans)
        return False

    def _choose(self, draw: float) -> int:
        point = draw * self._total
        for number in self._plans:
            if (point := point - self._feed.weights[number]) < 0:
                break
        return number


def _draws(key: int, first: int) -> Iterator[float]:
    for start in count(first, _DRAWS):
        bits = hashed(np.arange(start, start + _DRAWS), key)
        yield from ((bits >> np.uint64(11)) / 2**53).tolist()
