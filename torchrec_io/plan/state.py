"""Where a loop stands in its data, and the state that says so."""

from collections.abc import Mapping
from typing import Any, NamedTuple

VERSION = 1


class Pass(NamedTuple):
    """One worker's pass over some data."""

    epoch: int
    repeat: int
    """How many passes came before, if nobody sets epochs. It never changes who owns a record."""
    worker: int
    workers: int
    salt: int = 0
    """Gives a mixture's members random numbers of their own."""
    is_endless: bool = False
    """Whether a mixture starts the data again when it ends, so that its length does not matter."""


def as_lists(value: Any) -> Any:
    """Return a position as JSON would give it back."""
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def as_tuples(value: Any) -> Any:
    """Return a position without our own classes, which `torch.load` would refuse."""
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
    saved, now = _on_any_rank(saved), _on_any_rank(now)
    if changes := [f"{k}={saved.get(k)}, not {v}" for k, v in now.items() if saved.get(k) != v]:
        raise ValueError(
            f"This state was saved with {'; '.join(changes)}. Resume with the same settings."
        )


def _on_any_rank(layout: Mapping[str, Any]) -> dict[str, Any]:
    shared = {name: value for name, value in layout.items() if name != "rank"}
    if "streams" in shared:
        shared["streams"] = list(map(_on_any_rank, shared["streams"]))
    return shared
