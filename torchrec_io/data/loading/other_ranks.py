"""From one rank's place in a stream to this rank's, since trainers save only one.

Ranks take their steps together, so all that carries over is how far each reader has come.
"""

from collections.abc import Mapping
from typing import Any

from ...plan.shuffle_buffer import Mark, Position
from ...plan.state import Pass
from ...storage.threads import NO_HELPERS
from .job import Feed


def own_position(feed: Feed, saved: Mapping[str, Any], this: Pass, position: Any) -> Any:
    """Return where this rank's worker stood when that of the `saved` layout was at `position`."""
    if position is None or _ranks(saved) == _ranks(feed.layout(this.workers)):
        return position
    if "streams" not in saved and _leaves_out(saved):
        raise ValueError(
            f"This state is rank {saved['rank']}'s. Each rank of this stream leaves out samples "
            "of its own and makes up for none, so it says nothing of the others. Load each rank's "
            'own state, or read the stream through Mixture([stream], [1], stop="never").'
        )
    if all(map(_keeps_step, saved.get("streams", ()))):
        return _as_counts(saved, position)
    # The members end at other draws on each rank, so the draws have to be made again.
    plan, own = feed.plan(this, None, NO_HELPERS), None
    while (own is None or _items(own) < _items(position)) and plan.advance():
        own = plan.position
        if plan.is_full():
            plan.cut()
    return own


def _ranks(layout: Mapping[str, Any]) -> list[Any]:
    return [layout.get("rank"), *map(_ranks, layout.get("streams", ()))]


def _leaves_out(layout: Mapping[str, Any]) -> bool:
    skips = layout.get("on_error") == "skip" and layout["balance"] == "none"
    return skips or bool(layout.get("filter"))


def _keeps_step(layout: Mapping[str, Any]) -> bool:
    """Whether a mixture's member has as many items on each rank."""
    if layout.get("balance") == "none" or _leaves_out(layout):
        return False
    return all(map(_keeps_step, layout.get("streams", ())))


def _items(position: Any) -> int:
    """Return how many items a mixture has given. A member's end uses up a draw."""
    drawn, places = position
    return int(drawn - places.count(None))


def _as_counts(layout: Mapping[str, Any], position: Any) -> Any:
    """Return a position in numbers that are the same on all ranks. Nothing is read."""
    if position is None or isinstance(position, int):  # A map-style dataset's is that already.
        return position
    if "streams" in layout:
        drawn, places = position
        return drawn, [
            None if place is None else (place[0], _as_counts(member, place[1]))
            for member, place in zip(layout["streams"], places, strict=True)
        ]
    mark, handed_out = position
    records, size = Mark(*mark).records_read + handed_out, layout["batch_size"] or 1
    return Position(Mark(), -(-records // size) * size)  # Its last batch may have been shorter.
