"""Identifies a pass over the data, and converts and checks saved states."""

from collections.abc import Mapping
from typing import Any, NamedTuple

VERSION = 1


class Pass(NamedTuple):
    """One worker's pass over some data."""

    epoch: int
    repeat: int
    """The number of earlier passes, if `set_epoch` is never called. Sharding ignores it."""
    worker: int
    workers: int
    salt: int = 0
    """Mixed into the seeds, so that each member of a mixture has its own random numbers."""
    is_endless: bool = False
    """Whether a mixture repeats this data forever, so that ranks may have unequal lengths."""


def as_lists(value: Any) -> Any:
    """Return a position as nested lists, as a round trip through JSON would."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def as_tuples(value: Any) -> Any:
    """Return a position as nested plain tuples, since `torch.load` refuses our named ones."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def check_version(state: Mapping[str, Any]) -> None:
    if "version" not in state or "layout" not in state:
        raise ValueError("This is not a state that torchrec_io saved.")
    if state["version"] != VERSION:
        raise ValueError(
            f"This state has version {state['version']}. Upgrade torchrec_io to load it."
        )


def check_layout(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if saved.get("data") != now["data"]:
        raise ValueError("This state was saved from other data, so it cannot be resumed here.")
    saved, now = _without_rank(saved), _without_rank(now)
    if changes := [f"{k}={saved.get(k)}, not {v}" for k, v in now.items() if saved.get(k) != v]:
        raise ValueError(
            f"This state was saved with {'; '.join(changes)}. Resume with the same settings."
        )


def _without_rank(layout: Mapping[str, Any]) -> dict[str, Any]:
    shared = {name: value for name, value in layout.items() if name != "rank"}
    if "streams" in shared:
        shared["streams"] = list(map(_without_rank, shared["streams"]))
    return shared
