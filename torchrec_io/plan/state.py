"""Identifies a pass over the data, and converts and checks saved states."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

VERSION = 2

# A setting that differs only because one of these does is not worth naming.
_FOLLOWS = {
    "shuffle": {"order"},
    "seed": {"shuffle", "order"},
    "interleave": {"shuffle"},
    "indexed": {"world_size", "workers", "batch_size"},
}
# What a mixture's map-style member takes from the first stream, where it is compared.
_INHERITED = {"world_size", "batch_size", "balance", "drop_last", "workers"}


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
    rank_shift: int = 0
    """Reads the share of the rank so many after this one, whose own share has no samples."""


def to_state(layout: Mapping[str, Any], epoch: int, position: Any) -> dict[str, Any]:
    """Return a state that shares no list or dict with its arguments, which a load may edit."""
    # `torch.distributed.checkpoint` takes each key of a state from whichever rank it likes, so what
    # differs between ranks must not be spread over several.
    saved = epoch, ranks_of(layout), position
    return as_lists({"version": VERSION, "layout": layout, "epoch": epoch, "position": saved})  # type: ignore[no-any-return]


def from_state(state: Mapping[str, Any]) -> tuple[int, list[Any], Any]:
    """Return the epoch, the `ranks_of` its saver, and the position, of a state of any version."""
    if "version" not in state or "layout" not in state:
        raise ValueError("This is not a state that torchrec_io saved.")
    if (version := state["version"]) not in (1, VERSION):
        raise ValueError(f"This state has version {version}. Upgrade torchrec_io to load it.")
    first = state["epoch"], ranks_of(state["layout"]), state["position"]
    return tuple(as_lists(first if version == 1 else state["position"]))


def ranks_of(layout: Mapping[str, Any]) -> list[Any]:
    """Return the rank in a layout, and in those of a mixture's members."""
    return [layout.get("rank"), *map(ranks_of, layout.get("streams", ()))]


def as_lists(value: Any) -> Any:
    """Return a copy as nested lists and dicts, as a round trip through JSON would."""
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def check_layout(saved: Mapping[str, Any], now: Mapping[str, Any], position: Any) -> None:
    """Raise unless a state's data and settings are those of now, apart from the rank."""
    before, data = saved.get("data", ""), now["data"]
    if before != data:
        is_comparable = type(before) is type(data) is list and len(before) == len(data)
        members = [n for n, own in enumerate(data) if before[n] != own] if is_comparable else []
        where = f" in member {members[0]} of the Mixture" if members else ""
        raise ValueError(
            f"This state was saved from other data{where}, or with another Subset, packing or "
            "choice of steps, so it cannot be resumed."
        )
    if "weights" in saved and "weights" in now and "streams" not in {*saved, *now}:
        saved, now = ({**one, "weights": _up_to(one["weights"], position)} for one in (saved, now))
    places: dict[str, list[str]] = {}
    for change, where in _changes(saved, now, "", _has_stream(now)):
        places.setdefault(change, []).append(where)
    if changes := [change + where[0] * (len(where) == 1) for change, where in places.items()]:
        raise ValueError(
            f"This state was saved with {'; '.join(changes)}. Resume with the same settings."
        )


def _changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], where: str, has_stream: bool
) -> Iterator[tuple[str, str]]:
    """Yield each setting that differs, and the member of a mixture that has it."""
    now = {"order": None, **now}  # Only a Loader with a sampler has one.
    differing = [name for name in now if saved.get(name) != now[name]]
    ignored = {"rank", "streams", *(_INHERITED if has_stream and "stop" in now else ())}
    for name in differing:
        if name not in ignored and _FOLLOWS.get(name, set()).isdisjoint(differing):
            yield f"{name}={saved.get(name)}, not {now[name]}", where
    for n, pair in enumerate(zip(saved.get("streams", ()), now.get("streams", ()), strict=False)):
        yield from _changes(*pair, f" in member {n}{where.replace(' in ', ' of ', 1)}", has_stream)


def _up_to(weights: list[Any], position: int | None) -> Any:
    """Return the part of a mixture's weights, or of their schedule, that a position has used."""
    if not isinstance(weights[0], list):
        return weights
    used = {start: own for start, own in weights if start < (position or 1)}
    return used if len(used) > 1 else used[0]


def _has_stream(layout: Mapping[str, Any]) -> bool:
    return "buffer_size" in layout or any(map(_has_stream, layout.get("streams", ())))
