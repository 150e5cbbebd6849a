"""What `prepare` makes of each episode, a few steps at a time.

A shuffled batch touches as many episodes as it has samples, and no small cache would hold the next
batch's. So an episode is prepared when it is first needed, and a `Memo` keeps what changed:

    the size of the rest | each array in `_arrays`, for all steps | the rest, pickled

A later sample reads just its steps of those arrays. Usually there is no rest.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...codec.interface import Array
from ...errors import printable
from ...features.fields import Path
from ...features.spec import Spec
from ...features.steps.episodes import Found, Runs
from ...features.steps.items import LISTED, STACKED, copied
from ...features.values import Values, form_of, offsets_of, row_of, rows_of
from ...records.spans import gathered
from .memo import Memo
from .whole import Episode, Whole, flattened

_SIZE = np.dtype("<i8")

_Read: TypeAlias = Callable[[Array, Array, Array], Array]
"""Given rows, offsets in the bytes of those rows' episodes, and sizes, returns them end to end."""


class Leaf(NamedTuple):
    """A feature of the samples."""

    path: Path
    is_per_step: bool
    spec: Spec
    """What batches it: one step of it, if it is per step."""


class Prepared:
    """The first episode shows what `prepare` returns. All others must have the same features."""

    def __init__(
        self,
        whole: Whole,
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
        self._paths = {name: feature.field.path for name, feature in whole.features.items()}
        self._arrays: dict[str, Array] = {}
        """One step of each per-step array that `prepare` changes or adds."""
        for name, (path, is_per_step, _) in self.leaves.items():
            value = prepared[path]
            is_array = is_per_step and isinstance(value, np.ndarray)
            if is_array and not _same(value, stored.get(self._paths.get(name, ()))):
                self._arrays[name] = np.empty_like(value[0, ...], order="C")

    def _leaf(self, path: Path, value: Any, in_group: Callable[[str], bool]) -> Leaf:
        is_array, feature = isinstance(value, np.ndarray), self._whole.features.get(_name(path))
        has_length = _has_length(value)
        is_per_step = feature.is_per_step if feature else has_length and in_group(_name(path))
        if feature and has_length and is_array == feature.field.spec._stacks:
            return Leaf(path, is_per_step, feature.spec)
        return Leaf(path, is_per_step, STACKED if is_array else LISTED)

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
        """Yield these episodes, prepared, and keep what that changed."""
        for stored in self._whole.read(numbers, skips):
            yield self._run(stored)[0]

    def _run(self, stored: dict[int, Episode]) -> tuple[dict[int, Episode], list[bytes]]:
        prepared, contents = {}, []
        for number, episode in stored.items():
            prepared[number] = self._call(number, episode)
            self._check(number, prepared[number])
            contents.append(self._pack(episode, prepared[number], int(self._lengths[number])))
        self._memo.add(np.array(list(stored), np.int64), contents)
        return prepared, contents

    def _pack(self, stored: Episode, prepared: Episode, length: int) -> bytes:
        arrays, rest = [], {}
        for name, leaf in self.leaves.items():
            value, step = prepared[leaf.path], self._arrays.get(name)
            if step is None:
                if name not in self._paths or not _same(value, stored[self._paths[name]]):
                    rest[name] = value
            elif isinstance(value, np.ndarray) and form_of(value[0, ...]) == form_of(step):
                arrays.append(value.tobytes())
            else:
                arrays.append(bytes(length * step.nbytes))
                rest[name] = value
        pickled = pickle.dumps(rest, pickle.HIGHEST_PROTOCOL) if rest else b""
        return b"".join([np.array(len(pickled), _SIZE).tobytes(), *arrays, pickled])

    def needs_stored(self, name: str) -> bool:
        """Whether `apply` has to be given this feature as it is stored."""
        feature = self._whole.episodes.features.get(name)
        return feature is not None and (name not in self._arrays or feature.has_default)

    def apply(
        self, episodes: Array, wanted: Mapping[str, Runs | None], stored: Mapping[str, Found]
    ) -> dict[str, Found]:
        """Return what is wanted of these episodes, as `prepare` leaves it."""
        read, lengths = self._open(episodes), self._lengths[episodes]
        # One read takes the size of each episode's rest, and the wanted steps of each array.
        owners, offsets = [np.arange(len(episodes))], [np.zeros_like(lengths)]
        sizes = [np.full_like(lengths, _SIZE.itemsize)]
        at = sizes[0]  # Where each episode's next array begins and, after the last, its rest.
        for name, step in self._arrays.items():
            if runs := wanted.get(name):
                owners.append(runs.rows)
                offsets.append(at[runs.rows] + runs.firsts * step.nbytes)
                sizes.append(runs.counts * step.nbytes)
            at = at + lengths * step.nbytes
        data = read(np.concatenate(owners), np.concatenate(offsets), np.concatenate(sizes))
        parts = iter(np.split(data, np.cumsum([each.sum() for each in sizes])))
        rest_sizes = next(parts).view(_SIZE)

        values: dict[str, Values] = {name: found.values for name, found in stored.items()}
        for name, step in self._arrays.items():
            if runs := wanted.get(name):  # Copied, so that it is aligned.
                shape = int(runs.counts.sum()), *step.shape
                values[name] = next(parts).copy().view(step.dtype).reshape(shape)
        if len(rows := np.flatnonzero(rest_sizes)):
            _, firsts, inverse = np.unique(episodes[rows], return_index=True, return_inverse=True)
            once = rows[firsts]  # One row for each episode.
            data, bounds = read(once, at[once], rest_sizes[once]), offsets_of(rest_sizes[once])
            rests = [pickle.loads(part.data) for part in np.split(data, bounds[1:-1])]
            by_row = {row: rests[i] for row, i in zip(rows.tolist(), inverse, strict=True)}
            for name in {name for rest in rests for name in rest}.intersection(wanted):
                values[name] = _patched(values.get(name), name, wanted[name], by_row)
        return {
            name: Found(values[name], stored[name].is_stored if name in stored else None)
            for name in wanted
        }

    def _open(self, episodes: Array) -> _Read:
        """Prepare those that need it, and return what reads their bytes."""
        places = self._memo.places[episodes]
        if not places.all():
            missing = np.unique(episodes[places == 0])
            contents = [part for some in self._whole.read(missing) for part in self._run(some)[1]]
            places = self._memo.places[episodes]
            if not places.all():
                return self._beside_full_memo(places, missing.searchsorted(episodes), contents)
        return lambda rows, offsets, sizes: self._memo.read(places[rows] + offsets, sizes)

    def _beside_full_memo(self, places: Array, numbers: Array, contents: list[bytes]) -> _Read:
        """Read each row from the memo or, if it has no place there, from `contents[its number]`."""
        fresh = np.frombuffer(b"".join(contents), np.uint8)
        fresh_starts = offsets_of(list(map(len, contents)))

        def read(rows: Array, offsets: Array, sizes: Array) -> Array:
            data, starts = fresh, fresh_starts[numbers[rows]] + offsets
            if (is_kept := places[rows] != 0).any():
                kept = self._memo.read((places[rows] + offsets)[is_kept], sizes[is_kept])
                data = np.concatenate([fresh, kept])
                starts[is_kept] = len(fresh) + offsets_of(sizes[is_kept])[:-1]
            return gathered(data, starts, starts + sizes)

        return read


def _patched(
    values: Values | None, name: str, runs: Runs | None, rests: dict[int, dict[str, Any]]
) -> list[Any]:
    """Return `values`, with those in the rest of each row's episode in their places."""
    if runs is None:
        own = [None] * len(rests) if values is None else list(rows_of(values))
        for row, rest in rests.items():
            own[row] = copied(rest[name]) if name in rest else own[row]
        return own
    rows, steps = runs.steps()
    own = [None] * len(rows) if values is None else list(rows_of(values))
    for i, (row, step) in enumerate(zip(rows.tolist(), steps.tolist(), strict=True)):
        if name in rests.get(row, ()):
            own[i] = copied(row_of(rests[row][name], step))
    return own


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _has_length(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return form_of(one) == form_of(other) and one.tobytes() == other.tobytes()
    if isinstance(other, list) and other and not isinstance(other[0], str | bytes):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, list) and one and not isinstance(one[0], str | bytes):
        return False
    return bool(one == other)
