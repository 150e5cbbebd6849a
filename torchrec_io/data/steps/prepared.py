"""Runs the user's `prepare` once for each episode, and serves a few steps of the result at a time.

A shuffled batch touches as many episodes as it has samples, so no small cache would hold the next
batch's. An episode is therefore prepared when first needed, and a `Memo` keeps what changed:

    the size of the extras | each array in `_arrays`, for all steps | the extras, pickled

A later sample reads just its steps of those arrays. The extras are a dict of any other changed
values, such as strings. Usually there are none.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...codec.interface import Array
from ...errors import printable
from ...features.fields import Path
from ...features.spec import Spec
from ...features.steps.episodes import FeatureValues, Runs
from ...features.steps.items import LISTED, STACKED, copied
from ...features.values import Values, form_of, row_of, rows_of
from .memo import Memo
from .whole import Episode, WholeEpisodes, flattened

_SIZE = np.dtype("<i8")


class SampleFeature(NamedTuple):
    """A feature of the samples, which is stored or made by `prepare`."""

    path: Path
    is_per_step: bool
    spec: Spec
    """The spec that batches the feature: of one step, if it is per step."""


class Prepared:
    """The episodes as `prepare` returns them. All must have the features that the first has."""

    def __init__(
        self,
        whole: WholeEpisodes,
        prepare: Callable[[Any], Any],
        in_group: Callable[[str], bool],
        first: tuple[int, Episode],
    ) -> None:
        self._whole, self._prepare = whole, prepare
        self._lengths = whole.episodes.lengths
        self._memo = Memo(len(self._lengths))
        number, stored = first
        prepared = self._call(number, stored)
        self.leaves = {_name(path): self._leaf(path, v, in_group) for path, v in prepared.items()}
        self._check(number, prepared)
        self._arrays: dict[str, Array] = {}
        """One step of each per-step array that `prepare` changes or adds."""
        for name, (path, is_per_step, _) in self.leaves.items():
            value = prepared[path]
            is_array = is_per_step and isinstance(value, np.ndarray)
            if is_array and self._is_changed(name, value, stored):
                self._arrays[name] = np.empty_like(value[0, ...], order="C")

    def _leaf(self, path: Path, value: Any, in_group: Callable[[str], bool]) -> SampleFeature:
        is_array, feature = isinstance(value, np.ndarray), self._whole.features.get(_name(path))
        has_length = _has_length(value)
        is_per_step = feature.is_per_step if feature else has_length and in_group(_name(path))
        if feature and has_length and is_array == feature.field.spec._stacks:
            return SampleFeature(path, is_per_step, feature.spec)
        return SampleFeature(path, is_per_step, STACKED if is_array else LISTED)

    def _is_changed(self, name: str, value: Any, stored: Episode) -> bool:
        feature = self._whole.features.get(name)
        return feature is None or not _same(value, stored[feature.field.path])

    def _call(self, number: int, stored: Episode) -> Episode:
        result = self._whole.call(self._prepare, "prepare", number, stored)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"prepare must return the episode, a dict, but returned {result!r:.60}."
            )
        return flattened(result)

    def _check(self, number: int, prepared: Episode) -> None:
        paths, length = {leaf.path for leaf in self.leaves.values()}, int(self._lengths[number])
        if odd := paths.symmetric_difference(prepared):
            raise ValueError(
                f'{self._whole.place(number)}: prepare gives "{printable(_name(min(odd)))}" for '
                "some episodes and not for others, or twice. Always return the same features."
            )
        for name, (path, is_per_step, _) in self.leaves.items():
            value = prepared[path]
            count = len(value) if _has_length(value) else "no"
            if is_per_step and count != length:
                raise ValueError(
                    f"{self._whole.place(number)}: prepare gives {count} steps of "
                    f'"{printable(name)}", but the episode has {length}. It must keep the count: '
                    "leave steps out with keep=, and put what is not per step outside the group."
                )

    def read(self, numbers: Array, skips: bool) -> Iterator[dict[int, Episode]]:
        """Yield these episodes prepared, a few at a time, and add them to the memo."""
        for stored in self._whole.read(numbers, skips):
            yield self._run(stored)[0]

    def _run(self, stored: dict[int, Episode]) -> tuple[dict[int, Episode], dict[int, bytes]]:
        """Prepare episodes. Return them, and the bytes that were offered to the memo."""
        prepared, contents = {}, {}
        for number, episode in stored.items():
            prepared[number] = self._call(number, episode)
            self._check(number, prepared[number])
            contents[number] = self._pack(episode, prepared[number], int(self._lengths[number]))
        self._memo.add(contents)
        return prepared, contents

    def _pack(self, stored: Episode, prepared: Episode, length: int) -> bytes:
        arrays, extras = [], {}
        for name, leaf in self.leaves.items():
            value, step = prepared[leaf.path], self._arrays.get(name)
            if step is None:
                if self._is_changed(name, value, stored):
                    extras[name] = value
            elif isinstance(value, np.ndarray) and form_of(value[0, ...]) == form_of(step):
                arrays.append(value.tobytes())
            else:  # Its shape or dtype is not the first episode's, so zeros hold its place.
                arrays.append(bytes(length * step.nbytes))
                extras[name] = value
        pickled = pickle.dumps(extras, pickle.HIGHEST_PROTOCOL) if extras else b""
        return b"".join([np.array(len(pickled), _SIZE).tobytes(), *arrays, pickled])

    def needs_stored(self, name: str) -> bool:
        """Whether `apply` has to be given this feature as it is stored."""
        feature = self._whole.episodes.features.get(name)
        return feature is not None and (name not in self._arrays or feature.has_default)

    def apply(
        self,
        episodes: Array,
        wanted: Mapping[str, Runs | None],
        stored: Mapping[str, FeatureValues],
    ) -> dict[str, FeatureValues]:
        """Return the wanted features of these episodes: `stored`, with what `prepare` changed."""
        fresh: dict[int, bytes] = {}
        if not (places := self._memo.places[episodes]).all():
            for some in self._whole.read(np.unique(episodes[places == 0])):
                fresh |= self._run(some)[1]

        # One read takes the size of each episode's extras, and the wanted steps of each array.
        lengths = self._lengths[episodes]
        at = np.full_like(lengths, _SIZE.itemsize)  # Each episode's next array, or its extras.
        ranges = [(episodes, np.zeros_like(at), at)]
        for name, step in self._arrays.items():
            if runs := wanted.get(name):
                offsets = at[runs.rows] + runs.firsts * step.nbytes
                ranges.append((episodes[runs.rows], offsets, runs.counts * step.nbytes))
            at = at + lengths * step.nbytes
        owners, offsets, sizes = np.concatenate(ranges, axis=1)
        data = self._memo.read(owners, offsets, sizes, fresh)
        parts = iter(np.split(data, np.cumsum([each.sum() for _, _, each in ranges])))
        sizes = next(parts).view(_SIZE)

        values: dict[str, Values] = {name: found.values for name, found in stored.items()}
        for name, step in self._arrays.items():
            if runs := wanted.get(name):  # Copied, so that it is aligned.
                shape = int(runs.counts.sum()), *step.shape
                values[name] = next(parts).copy().view(step.dtype).reshape(shape)
        if sizes.any():
            extras = self._extras(episodes, at, sizes, fresh)
            for name in {name for each in extras for name in each}.intersection(wanted):
                values[name] = _patched(values.get(name), name, wanted[name], extras)
        return {
            name: FeatureValues(values[name], stored[name].is_stored if name in stored else None)
            for name in wanted
        }

    def _extras(
        self, episodes: Array, offsets: Array, sizes: Array, fresh: dict[int, bytes]
    ) -> list[dict[str, Any]]:
        """Return the extras of each row's episode. Rows of one episode share a dict."""
        numbers, rows, inverse = np.unique(episodes, return_index=True, return_inverse=True)
        data = self._memo.read(numbers, offsets[rows], sizes[rows], fresh)
        parts = np.split(data, np.cumsum(sizes[rows])[:-1])
        extras: list[Any] = [pickle.loads(part.data) if len(part) else {} for part in parts]
        return [extras[i] for i in inverse]


def _patched(
    values: Values | None, name: str, runs: Runs | None, extras: list[dict[str, Any]]
) -> list[Any]:
    """Return a feature's values, replacing those for which the row's extras have another."""
    rows, steps = (np.arange(len(extras)), None) if runs is None else runs.steps()
    patched = [None] * len(rows) if values is None else list(rows_of(values))
    for i, row in enumerate(rows.tolist()):
        if name in extras[row]:
            value = extras[row][name]
            patched[i] = copied(value if steps is None else row_of(value, int(steps[i])))
    return patched


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _has_length(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _same(one: Any, other: Any) -> bool:
    """Whether two values have the same types and bits, so that NaN equals itself."""
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return form_of(one) == form_of(other) and one.tobytes() == other.tobytes()
    if isinstance(other, list) and other and not isinstance(other[0], str | bytes):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, list) and one and not isinstance(one[0], str | bytes):
        return False
    return bool(one == other)
