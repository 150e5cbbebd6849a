"""Drawing from several streams or datasets."""

import math
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from ..errors import warn
from ..features.columns import Picks
from ..features.seeds import hashed, uniform
from ..plan import order
from ..plan.shuffle_buffer import BLOCK_RECORDS
from ..plan.state import Pass
from ..records.spans import ramp
from ..storage.threads import Executor
from .iterable import Stream
from .loading.job import Batching, Feed, Job, Plan, joined
from .loading.map_feed import BlendFeed, Mixing
from .ranks import Ranks

_DRAWS = 1024
_PATIENCE = 1000  # A member is given up after so many tries in a row, in whole laps.


class Mixture(Stream):
    """Takes each item from one of several streams or map-style datasets, at random by weight.

    A stream shuffles and shards by its own settings. A map-style dataset is read in a new
    permutation on every lap. All ranks make the same choices, so they stay in step if the streams
    do. With only map-style members, `Loader` does the sharding, and the order and the saved state
    do not depend on the numbers of ranks, workers or threads.

    Args:
        streams: Streams, mixtures or map-style datasets. If one stream yields batches, all must.
        weights: A positive number for each. They count items: samples, or such batches. An
            endless mixture of map-style datasets also takes zeros, and a schedule such as
            `{0: [3, 1], 1_000_000: [0, 1]}`, which changes them after so many samples of all ranks.
        seed: With the epoch, decides the choices, and the order of each map-style dataset.
        stop: "longest" goes on until all have ended, and so gives every sample once. "shortest"
            ends when one has run out. "never" starts that one again.

    Examples:
        >>> parts = [tio.TFRecordStream("train.tfrecord", bytes, shuffle=True) for _ in range(2)]
        >>> sum(1 for _ in tio.Mixture(parts, [3, 1]))
        20
    """

    def __init__(
        self,
        streams: Sequence[Any],
        weights: Sequence[float] | Mapping[int, Sequence[float]],
        *,
        seed: int = 0,
        stop: Literal["longest", "shortest", "never"] = "longest",
    ) -> None:
        super().__init__()
        streams = list(streams)
        if not all(isinstance(each, Stream) or _is_map_style(each) for each in streams):
            raise TypeError(
                "A Mixture takes TFRecordStreams, map-style datasets or other Mixtures."
            )
        iterables = [each for each in streams if isinstance(each, Stream)]
        for stream in iterables:
            stream._refuse_own_iter("A Mixture")
        if stop not in ("longest", "shortest", "never"):
            raise ValueError(f'stop must be "longest", "shortest" or "never", not {stop!r}.')
        (_, first), *changes = phases = _phases(weights, len(streams))
        if (iterables or stop != "never") and (changes or not all(first)):
            raise ValueError(
                "Weights must be positive and cannot change, unless all members are map-style "
                f'datasets and stop="never". They are {weights}.'
            )
        self._mixing = Mixing(streams, phases, operator.index(seed), stop)
        batchings = [stream._batching for stream in iterables if stream._batching]
        if len({batching.size is None for batching in batchings}) > 1:
            raise ValueError("Give batch_size to all of a Mixture's streams, or to none.")
        self._batching = batchings[0] if batchings else None
        self.batch_size = batchings[0].size if batchings else None
        self._ranks = Ranks(None, None)
        self._is_map_style = not iterables
        if self._is_map_style and stop == "never":
            empty = {number for number, dataset in enumerate(streams) if not len(dataset)}
            for _, own in phases:
                wanted = {number for number, weight in enumerate(own) if weight}
                for number in sorted(wanted & empty):
                    _leave_out(self._mixing, number, is_last=wanted <= empty)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._mixing.members):,} members>"

    def _feed(
        self, batch_size: int | None = None, drop_last: bool = False, outer: Batching | None = None
    ) -> Feed:
        """`outer` is for a mixture without streams: that of a Loader, or of a stream beside it."""
        batching = self._batching or outer or Batching(None, False, self._ranks, "pad")

        def feed_of(member: Any) -> Feed:
            if isinstance(member, Mixture):
                return member._feed(outer=batching)
            if isinstance(member, Stream):
                return member._feed()
            alone = Mixing([member], [(0, [1])], self._mixing.seed, "longest")
            return BlendFeed(batching, None, alone)

        if self._is_map_style:
            return BlendFeed(batching, None, self._mixing)
        members = list(map(feed_of, self._mixing.members))
        own = batching._replace(size=batch_size or batching.size, drop_last=drop_last)
        return _MixtureFeed(own, members, self._mixing, batch_size or 1)


def _phases(weights: Any, members: int) -> list[tuple[int, list[float]]]:
    """Check weights or a schedule. Return the position at which each new set of them begins."""
    schedule = weights if isinstance(weights, Mapping) else {0: weights}
    if not all(isinstance(start, Integral) for start in schedule) or min(schedule, default=1):
        raise ValueError(f"A schedule's keys are counts of samples, from 0 on, not {[*schedule]}.")
    phases: list[tuple[int, list[float]]] = []
    for start in sorted(schedule):
        own = [float(weight) for weight in schedule[start]]
        if not members or len(own) != members:
            raise ValueError(f"{members} streams cannot have {len(own)} weights.")
        if not any(own) or not all(0 <= weight < math.inf for weight in own):
            raise ValueError(f"Weights must be positive, not {own}.")
        if not phases or own != phases[-1][1]:
            phases.append((int(start), own))
    return phases


def _leave_out(mixing: Mixing, number: int, is_last: bool) -> None:
    """Warn that an endless mixture's member never gives a sample, or raise if it was the last."""
    problem = (
        f"Member {number} of the endless Mixture, {mixing.members[number]!r}, gives no samples: it "
        "is empty, its filter keeps none, or it has too few for a step"
    )
    if is_last:
        raise ValueError(f"{problem}. No other member has any either.")
    warn(f"{problem}. The others take its share.")


def _is_map_style(data: Any) -> bool:
    is_other = isinstance(data, IterableDataset | str | bytes)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_other


@dataclass
class _MixtureFeed(Feed):
    """A mixture of which at least one member is a stream."""

    members: list[Feed]
    mixing: Mixing
    draws_an_item: int
    """More than one where the members give samples, and the mixture batches them."""

    def length(self, workers: int) -> int:
        if self.mixing.stop != "longest":
            raise TypeError(f'A Mixture with stop="{self.mixing.stop}" has no fixed length.')
        draws = sum(member.length(1) for member in self.members)
        if workers > 1 and self.batch_size and not self.members[0].batch_size:
            raise TypeError("Each worker makes its own last batch, so the length is not known.")
        whole, rest = divmod(draws, self.draws_an_item)
        return whole + self.batching.is_item(rest)

    def layout(self, workers: int) -> dict[str, Any]:
        layouts = [member.layout(workers) for member in self.members]
        data = [layout.pop("data") for layout in layouts]
        return {"data": data, "rank": layouts[0]["rank"], "streams": layouts, **self.mixing.layout}

    def others_go_on(self, position: Any) -> bool:
        return any(member.others_go_on(None) for member in self.members)

    def plan(self, this: Pass, position: Any, executor: Executor) -> Plan:
        return _MixturePlan(self, this, position, executor)

    def on_this_rank(self, passes: list[Pass], turn: int, positions: list[Any]) -> Any:
        if self.stays_in_step():
            return super().on_this_rank(passes, turn, positions)
        # Its members and workers run out at other times on each rank, so replay its steps.
        # Each draw has given an item, unless the member had ended.
        items = [drawn - places.count(None) for drawn, places in filter(None, positions)]
        steps = sum(-(-own // self.draws_an_item) for own in items)
        plans = deque(enumerate(self.plan(this, None, Executor()) for this in passes))
        turn, positions = 0, [None] * len(passes)
        while steps and plans:
            worker, plan = plans.popleft()
            if position := plan.advance():
                steps, turn, positions[worker] = steps - 1, (worker + 1) % len(passes), position
                plans.append((worker, plan))
                if plan.is_full():
                    plan.cut()
        return turn, positions

    def as_counts(self, position: Any) -> Any:
        drawn, places = position
        # Of each `_Place`, only the position changes.
        return drawn, [
            place and (place[0], place[1] and member.as_counts(place[1]), *place[2:])
            for member, place in zip(self.members, places, strict=True)
        ]

    def stays_in_step(self) -> bool:
        return all(member.stays_in_step() for member in self.members)


class _Place(NamedTuple):
    """Where a member stands. One that has ended has None instead."""

    lap: int = 0
    position: Any = None
    shift: int = 0
    """Whose share of the lap it reads: the worker's so many after this one, over all ranks."""


class _MixturePlan(Plan):
    """Draws from the members' plans. A position is the number of draws, and each member's place."""

    def __init__(self, feed: _MixtureFeed, this: Pass, position: Any, executor: Executor) -> None:
        self._feed, self._pass, self._executor = feed, this, executor
        _, phases, self._seed, self._stop = feed.mixing
        _, self._weights = phases[0]  # With a stream, they never change.
        self._drawn: int
        self._drawn, saved = position or (0, [_Place()] * len(feed.members))
        self._places = [place and _Place(*place) for place in saved]
        self._plans = {n: self._open(n, place) for n, place in enumerate(self._places) if place}
        self._total = math.fsum(self._weights[number] for number in self._plans)
        seed = order.hash64("mixture", self._seed, this.epoch, this.worker)
        self._draws = _draws(seed, self._drawn)
        self._picks: list[Plan] = []  # The member that each item of the coming job is from.

    def advance(self) -> Any:
        wanted, drawn, position = self._feed.draws_an_item, 0, None
        while drawn < wanted and self._draw():
            drawn += 1
            position = self._drawn, tuple(self._places)
        return position if self._feed.batching.is_item(drawn) else None

    def is_full(self) -> bool:
        if self._feed.batch_size is not None or len(self._picks) >= BLOCK_RECORDS:
            return True
        return self._picks[-1].is_full()

    def cut(self) -> Job:
        picks, self._picks = self._picks, []
        numbers = {plan: number for number, plan in enumerate(dict.fromkeys(picks))}
        jobs = [plan.cut() for plan in numbers]
        if len(jobs) == 1:
            return jobs[0]
        members = np.array(list(map(numbers.get, picks)))
        rows = np.empty_like(members)  # Each member's samples are taken in their order.
        rows[members.argsort(kind="stable")] = ramp(np.bincount(members))[1]
        return joined(jobs, Picks(members, rows))

    def _open(self, number: int, place: _Place) -> Plan:
        # Each lap is an epoch of its own to the member, so it has a new order.
        this = self._pass
        epoch = order.hash64("lap", this.epoch, place.lap) if place.lap else this.epoch
        salt = order.hash64(this.salt, self._seed, number)
        is_endless = this.is_endless or self._stop == "never"
        this = this._replace(epoch=epoch, salt=salt, is_endless=is_endless)
        if place.shift:
            ranks, worker = place.shift // this.workers, (this.worker + place.shift) % this.workers
            repeat = order.hash64(this.repeat, place.shift)  # For an order and numbers of its own.
            this = this._replace(worker=worker, rank_shift=this.rank_shift + ranks, repeat=repeat)
        return self._feed.members[number].plan(this, place.position, self._executor)

    def _draw(self) -> bool:
        """Add one member's next item, unless the mixture has ended."""
        while self._plans:
            self._drawn += 1
            number = self._choose(next(self._draws))
            if position := self._plans[number].advance() or self._go_round(number):
                lap, _, shift = self._places[number]
                self._places[number] = _Place(lap, position, shift)
                self._picks.append(self._plans[number])
                return True
            self._places[number] = None
            # With "shortest", another lap may draw other members before this one.
            self.tries += self._plans.pop(number).tries + (self._stop == "shortest")
            if self._stop == "never":
                _leave_out(self._feed.mixing, number, is_last=not self._plans)
            elif self._stop == "shortest":
                self._plans.clear()
            self._total = math.fsum(self._weights[number] for number in self._plans)
        return False

    def _go_round(self, number: int) -> Any:
        """In an endless mixture, `advance` a member in a new lap, unless it can never give an item.

        If this worker's share of the lap has none, it tries every other worker's share in turn.
        """
        if self._stop != "never":
            return None
        lap, position, _ = self._places[number]
        readers = self._pass.workers * self._feed.members[number].share.world_size
        tries = self._plans[number].tries if position is None else 0
        for attempt in count(lap * readers + (1 if position is None else readers)):
            lap, shift = divmod(attempt, readers)
            place = self._places[number] = _Place(lap, None, shift)
            plan = self._plans[number] = self._open(number, place)
            if first := plan.advance():
                return first
            tries += plan.tries
            if shift == readers - 1 and not 0 < tries < _PATIENCE:
                break
        return None

    def _choose(self, draw: float) -> int:
        point = draw * self._total
        for number in self._plans:
            if (point := point - self._weights[number]) < 0:
                break
        return number


def _draws(seed: int, first: int) -> Iterator[float]:
    for start in count(first, _DRAWS):
        yield from uniform(hashed(np.arange(start, start + _DRAWS), seed)).tolist()
