"""Converts another rank's stream position to this rank's, since trainers save only one.

Ranks read different records but stay in step, so only each worker's count of items carries over.
"""

from collections.abc import Mapping
from typing import Any

from ...plan.shuffle_buffer import Mark, Position
from ...plan.state import Pass
from ...storage.threads import Executor
from .job import Feed


def position_on_this_rank(feed: Feed, saved: Mapping[str, Any], this: Pass, position: Any) -> Any:
    """Return this rank's equivalent of `position`, which a worker saved with layout `saved`."""
    if position is None or _ranks(saved) == _ranks(feed.layout(this.workers)):
        return position
    if "streams" not in saved and _drops_samples(saved):
        raise ValueError(
            f"This state is rank {saved['rank']}'s. Each rank of this stream leaves out samples "
            "of its own and makes up for none, so it says nothing of the others. Load each rank's "
            'own state, or read the stream through Mixture([stream], [1], stop="never").'
        )
    if all(map(_stays_in_step, saved.get("streams", ()))):
        return _as_counts(saved, position)
    # A mixture's members run out at different draws on each rank, so replay the draws.
    plan, own = feed.plan(this, None, Executor()), None
    while (own is None or _items_yielded(own) < _items_yielded(position)) and plan.advance():
        own = plan.position
        if plan.is_full():
            plan.cut()
    return own


def _ranks(layout: Mapping[str, Any]) -> list[Any]:
    return [layout.get("rank"), *map(_ranks, layout.get("streams", ()))]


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
            None if place is None else (place[0], _as_counts(member, place[1]))
            for member, place in zip(layout["streams"], places, strict=True)
        ]
    mark, handed_out = position
    records, size = Mark(*mark).records_read + handed_out, layout["batch_size"] or 1
    return Position(Mark(), -(-records // size) * size)  # Round up a short last batch.
