"""Whole episodes without their images, as `prepare` and `keep` see them."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from ...codec.interface import Array
from ...errors import TFRecordError
from ...features.fields import Path, nest
from ...features.seeds import zero_seeds
from ...features.steps.episodes import Episodes, Runs
from ...features.steps.items import copied
from ...features.values import offsets_of, rows_of, stack
from .. import bad_samples
from ..transfer.tensors import to_array, to_torch

Episode: TypeAlias = dict[Path, Any]
"""Arrays, strings and lists, by their place in the nested dicts."""

_BYTES_AT_ONCE = 1 << 23


class WholeEpisodes:
    """Reads whole episodes without their images, and calls the user's functions on them."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes
        self.features = {n: f for n, f in episodes.features.items() if not f.field.spec._is_image}
        self._groups = {feature.field.path[:-1] for feature in episodes.features.values()}
        self._steps_at_once = 0  # Until the first episode has shown how large a step is.

    def read(self, numbers: Array, skips: bool = False) -> Iterator[dict[int, Episode]]:
        """Yield these episodes, a few megabytes at a time. `skips` leaves out bad ones."""
        ends, done = offsets_of(self.episodes.lengths[numbers]), 0
        while done < len(numbers):
            stop = max(done + 1, int(ends.searchsorted(ends[done] + self._steps_at_once)) - 1)
            yield self._skipping(numbers[done:stop]) if skips else self._read(numbers[done:stop])
            done = stop

    def first(self, skips: bool) -> tuple[int, Episode] | None:
        """Return the first episode that has steps, and its number."""
        for episodes in self.read(np.flatnonzero(self.episodes.lengths), skips):
            if episodes:
                return next(iter(episodes.items()))
        return None

    def _skipping(self, numbers: Array) -> dict[int, Episode]:
        """Read episodes, bisecting to find the bad ones, which are left out with a warning."""
        outcome = bad_samples.attempt(lambda: self._read(numbers))
        if not isinstance(outcome, TFRecordError):
            return outcome
        if len(numbers) == 1:
            warnings.warn(f"{outcome} The episode is left out.", stacklevel=1)
            return {}
        first, second = map(self._skipping, np.array_split(numbers, 2))
        return first | second

    def _read(self, numbers: Array) -> dict[int, Episode]:
        lengths = self.episodes.lengths[numbers]
        runs = Runs(np.arange(len(numbers)), np.zeros_like(lengths), lengths)
        wanted = {name: runs if f.is_per_step else None for name, f in self.features.items()}
        records, bounds = self.episodes.records(numbers), offsets_of(lengths).tolist()
        found = self.episodes.decode(records, wanted, zero_seeds(len(numbers)))
        whole: list[Episode] = [{} for _ in numbers]
        for name, feature in self.features.items():
            values, spec = found[name].values, feature.spec
            own: list[Any]
            if not feature.is_per_step:
                own = rows_of(values)
            elif isinstance(values, np.ndarray) and spec._stacks:
                own = [values[start:end] for start, end in pairwise(bounds)]
            else:
                steps = rows_of(values)
                own = [_stacked(steps[a:b], feature.field.spec) for a, b in pairwise(bounds)]
            for episode, value in zip(whole, own, strict=True):
                episode[feature.field.path] = value
        size = _size(list(whole[0].values())) / int(lengths[0])
        self._steps_at_once = int(_BYTES_AT_ONCE / (size + 64))
        return dict(zip(numbers.tolist(), whole, strict=True))

    def call(self, function: Callable[[Any], Any], name: str, number: int, episode: Episode) -> Any:
        """Give a user's function the episode as nested dicts of tensors, which it may change."""
        nested = nest((path, to_torch(copied(value))) for path, value in episode.items())
        if name == "prepare":  # It may add to a group that holds only images.
            for path in self._groups:
                branch = nested
                for part in path:
                    branch = branch.setdefault(part, {})
        try:
            return function(nested)
        except Exception as error:
            error.add_note(
                f"Raised by {name}= for episode {number}, which is {self.place(number)}."
            )
            if isinstance(error, StopIteration):  # A loop above would take it for the data's end.
                raise RuntimeError(f"{name}= raised StopIteration.") from error
            raise

    def place(self, number: int) -> str:
        return self.episodes.records(np.array([number])).place(0)


def flattened(tree: Mapping[str, Any], prefix: Path = ()) -> Episode:
    """Flatten the nested dicts that a user's function returned, and turn tensors into arrays."""
    episode: Episode = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            episode |= flattened(value, (*prefix, name))
        else:
            episode[*prefix, name] = _plain(value)
    return episode


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return to_array(value.detach().cpu().resolve_conj().resolve_neg())
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO":
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        is_numbers = len(value) and isinstance(value[0], int | float | np.number | np.bool_)
        return np.array(value) if is_numbers else list(map(_plain, value))
    return np.asarray(value) if isinstance(value, int | float | np.number | np.bool_) else value


def _stacked(steps: list[Any], spec: Any) -> Any:
    """Stack one episode's steps if its spec can, whatever shapes other episodes have."""
    pad = getattr(spec, "_item_pad", None)
    if spec._stacks and (pad is not None or len({step.shape for step in steps}) == 1):
        return stack(steps, pad, np.empty)
    return steps


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size, value)) + 64 * len(value)
    return value.nbytes if isinstance(value, np.ndarray) else len(value)
