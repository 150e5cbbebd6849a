"""Converts another rank's stream position to this rank's, since trainers save only one.

Ranks read different records but stay in step, so only each worker's count of items carries over.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, cast

from ...plan.shuffle_buffer import Mark
from ...plan.state import Pass
from ...storage.threads import Executor
from .job import Feed


def on_this_rank(feed: Feed, passes: list[Pass], turn: int, positions: list[Any]) -> Any:
    """Given whose turn it is and each worker's position on another rank, return this rank's."""
    layout = feed.layout(passes[0].workers)
    if "streams" not in layout and _drops_samples(layout):
        raise ValueError(
            "This state is another rank's. Each rank of this stream leaves out samples of its own "
            "and makes up for none, so it says nothing of the others. Load each rank's own state, "
            'or read the stream through Mixture([stream], [1], stop="never").'
        )
    if all(map(_stays_in_step, layout.get("streams", ()))):
        return turn, [_as_counts(layout, position) for position in positions]
    # A mixture's members and workers run out at other times on each rank, so replay its steps.
    size = cast(Any, feed).draws_an_item
    steps = sum(-(-_items_yielded(position) // size) for position in positions if position)
    plans = deque(enumerate(feed.plan(this, None, Executor()) for this in passes))
    turn, positions = 0, [None] * len(passes)
    while steps and plans:
        worker, plan = plans.popleft()
        if position := plan.advance():
            steps, turn, positions[worker] = steps - 1, (worker + 1) % len(passes), position
            plans.append((worker, plan))
            if plan.is_full():
                plan.cut()
    return turn, positions


def _drops_samples(layout: Mapping[str, Any]) -> bool:
    skips = layout.get("on_error") == "skip" and layout["balance"] == "none"
    return skips or bool(layout.get("filter"))


def _stays_in_step(layout: Mapping[str, Any]) -> bool:
    """Whether a mixture's member has the same number of items on every rank."""
    if layout.get("balance") == "none" or _drops_samples(layout):
        return False
    return all(map(_stays_in_step, layout.get("streams", ())))


def _items_yielded(position: Any) -> int:
    """Return how many items a mixture has yielded: one a draw, unless the member had ended."""
    drawn, places = position
    return int(drawn - places.count(None))


def _as_counts(layout: Mapping[str, Any], position: Any) -> Any:
    """Return a position as counts of items, which are the same on all ranks. Nothing is read."""
    if position is None or isinstance(position, int):  # A map-style position is a count.
        return position
    if "streams" in layout:
        drawn, places = position
        return drawn, [
            None if place is None else (place[0], _as_counts(member, place[1]), *place[2:])
            for member, place in zip(layout["streams"], places, strict=True)
        ]
    mark, handed_out = position
    records, size = Mark(*mark).records_read + handed_out, layout["batch_size"] or 1
    return Mark(), -(-records // size) * size  # Round up a short last batch.
