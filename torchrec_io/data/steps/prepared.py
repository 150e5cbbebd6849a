"""Whole episodes without their images, as `prepare` and `keep` see them, and what `prepare` made.

A shuffled batch touches as many episodes as it has samples, so no small cache would hold the next
batch's. An episode is therefore prepared when first needed, and a `Memo` keeps what changed:

    each array in `_arrays`, for all steps | the extras, pickled, or else a zero byte

A later sample reads just its steps of those arrays. The extras are a dict of any other changed
values, such as strings. Usually there are none.
"""

import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch

from ...codec import memory
from ...codec.interface import NO_DATA, Allocate, Array, Misfit
from ...errors import TFRecordError, printable, warn
from ...features.fields import Field, Path, name_of, nest, unnest
from ...features.raw import Raw
from ...features.seeds import Seeds, zero_seeds
from ...features.spec import derived
from ...features.steps import Decoded, Episodes, Feature, Wanted
from ...features.values import Values, form_of, offsets_of, row_of, rows_of, stack
from ...records.index.steps.read import Chosen
from ...records.spans import gathered, ramp
from ..bad_samples import split_at_bad
from ..transfer.tensors import to_array, to_torch

Episode: TypeAlias = dict[Path, Any]
"""Arrays, strings and lists, by their place in the nested dicts."""

_BYTES_AT_ONCE = 1 << 23


class WholeEpisodes:
    """Reads whole episodes without their images, and calls the user's functions on them."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes = episodes
        self.features = {n: f for n, f in episodes.features.items() if not f.needs_media}
        self._groups = {feature.field.path[:-1] for feature in episodes.features.values()}
        self._steps_at_once = 0  # Until the first episode has shown how large a step is.

    def read(self, numbers: Array, skips: bool = False) -> Iterator[dict[int, Episode]]:
        """Yield these episodes, a few megabytes at a time. `skips` leaves out bad ones."""
        ends, done = offsets_of(self.episodes.lengths[numbers]), 0
        while done < len(numbers):
            stop = max(done + 1, int(ends.searchsorted(ends[done] + self._steps_at_once)) - 1)
            some, done = numbers[done:stop], stop
            for _, found in split_at_bad(self._read, some, skips):
                if isinstance(found, TFRecordError):
                    warn(f"{found} The episode is left out.")
                else:
                    yield found

    def _read(self, numbers: Array) -> dict[int, Episode]:
        lengths = self.episodes.lengths[numbers]
        every, bounds = Chosen(*ramp(lengths)), offsets_of(lengths).tolist()
        wanted = {name: every if f.is_per_step else None for name, f in self.features.items()}
        _, found, _ = self.episodes.decode(numbers, wanted, zero_seeds(len(numbers)), memory.empty)
        whole: list[Episode] = [{} for _ in numbers]
        for name, feature in self.features.items():
            values, spec = found[name], feature.spec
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
        self._steps_at_once = int(_BYTES_AT_ONCE / (size + 64 * max(1, len(self.features))))
        return dict(zip(numbers.tolist(), whole, strict=True))

    def call(self, function: Callable[[Any], Any], name: str, number: int, episode: Episode) -> Any:
        """Give a user's function the episode as nested dicts of tensors, which it may change."""
        nested = nest((path, to_torch(deepcopy(value))) for path, value in episode.items())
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


def _plain(value: Any) -> Any:
    """Turn the tensors and numbers that a user's function returned into arrays."""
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


class Memo:
    """Holds some bytes for each episode. Threads and forked workers share it without a lock.

    The system removes the file however the process ends. Nothing is added once its disk is nine
    tenths full, nor outside Linux, where a file without a name cannot be opened again.
    """

    def __init__(self, episodes: int) -> None:
        # Where each episode's bytes begin, or 0 if they are not here.
        self._places = np.frombuffer(mmap.mmap(-1, 8 * episodes + 8), np.int64, episodes)
        self._mapped: Array = NO_DATA
        self._path: str | None = None
        if sys.platform == "linux":
            with suppress(OSError), tempfile.TemporaryFile(buffering=0) as file:
                file.write(b"\0")
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self._path = f"/proc/self/fd/{descriptor}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (len(self._places),)

    def add(self, contents: dict[int, bytes]) -> None:
        """Append each episode's bytes, unless the disk is nearly full."""
        if self._path is None:
            return
        data = b"".join(contents.values())
        # Each writer opens the file anew, so that its position tells where its bytes went.
        with suppress(OSError), open(self._path, "ab", buffering=0) as file:
            disk = os.fstatvfs(file.fileno())
            if 10 * disk.f_bavail >= disk.f_blocks and file.write(data) == len(data):
                starts = offsets_of(list(map(len, contents.values())))[:-1]
                self._places[list(contents)] = file.tell() - len(data) + starts

    def get(
        self, episodes: Array, make: Callable[[Array], dict[int, bytes]]
    ) -> tuple[Array, Array]:
        """Return a buffer, and where these episodes' bytes begin in it.

        `make` returns the bytes of episodes that are not here, and offers them to `add`.
        """
        made = make(np.unique(episodes[self._places[episodes] == 0]))
        if not (places := self._places[episodes]).all():  # There was no room for them.
            made |= make(np.unique(episodes[~np.isin(episodes, list(made))]))
            starts = dict(zip(made, offsets_of(list(map(len, made.values()))), strict=False))
            data = np.frombuffer(b"".join(made.values()), np.uint8)
            return data, np.array([starts[episode] for episode in episodes.tolist()])
        assert self._path is not None
        if len(data := self._mapped) < os.path.getsize(self._path):
            # The file has no name, so nothing can shorten it under the mapping.
            data = self._mapped = np.asarray(np.memmap(self._path, np.uint8, "r"))
        return data, places


class Undescribed(Raw):
    """A placeholder spec for what `prepare` made. It stacks arrays, or lists other values."""

    _is_placeholder = True
    _step = derived(lambda self: self)

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        try:
            return super()._batch(values, allocate)
        except Misfit as misfit:
            advice = "To pad what prepare makes, give Collate(features=) a VarLen(dtype, pad=0)."
            raise Misfit(misfit.row, f"{misfit.problem} {advice}") from None


class Prepared:
    """The episodes as `prepare` returns them. All must have the features that the first has."""

    def __init__(
        self,
        whole: WholeEpisodes,
        prepare: Callable[[Any], Any],
        in_group: Callable[[str], bool],
        some: dict[int, Episode],
    ) -> None:
        self._whole, self._prepare = whole, prepare
        self._lengths = whole.episodes.lengths
        self._memo = Memo(len(self._lengths))
        number, stored = next(iter(some.items()))
        prepared = self._call(number, stored)
        self.leaves = {name_of(path): self._leaf(path, v, in_group) for path, v in prepared.items()}
        self._check(number, prepared)
        self._arrays: dict[str, Array] = {}
        """One step of each per-step array that `prepare` changes or adds."""
        for name, leaf in self.leaves.items():
            value = prepared[leaf.field.path]
            is_array = leaf.is_per_step and isinstance(value, np.ndarray)
            if is_array and self._is_changed(name, value, stored):
                self._arrays[name] = np.empty_like(value[0, ...], order="C")
        features = whole.episodes.features.items()
        self._still_read = {n for n, f in features if n not in self._arrays or f.has_default}

    def _leaf(self, path: Path, value: Any, in_group: Callable[[str], bool]) -> Feature:
        name, is_array = name_of(path), isinstance(value, np.ndarray)
        stored, has_length = self._whole.features.get(name), _has_length(value)
        if stored and has_length and is_array == stored.field.spec._stacks:
            return Feature(stored.field._replace(path=path), stored.is_per_step)
        spec = Undescribed("int64", (), stack=is_array)
        is_per_step = stored.is_per_step if stored else has_length and in_group(name)
        return Feature(Field(path, stored.field.key if stored else name, spec), is_per_step)

    def _is_changed(self, name: str, value: Any, stored: Episode) -> bool:
        feature = self._whole.features.get(name)
        # Equal pickles have the same types and bits, so NaN equals itself.
        return not feature or pickle.dumps(value, 4) != pickle.dumps(stored[feature.field.path], 4)

    def _call(self, number: int, stored: Episode) -> Episode:
        result = self._whole.call(self._prepare, "prepare", number, stored)
        if not isinstance(result, Mapping):
            raise TypeError(
                f"prepare must return the episode, a dict, but returned {result!r:.60}."
            )
        return {path: _plain(value) for path, value in unnest(result)}

    def _check(self, number: int, prepared: Episode) -> None:
        paths, length = {leaf.field.path for leaf in self.leaves.values()}, self._lengths[number]
        if odd := paths.symmetric_difference(prepared):
            raise ValueError(
                f'{self._whole.place(number)}: prepare gives "{printable(name_of(min(odd)))}" for '
                "some episodes and not for others, or twice. Always return the same features."
            )
        for name, leaf in self.leaves.items():
            value = prepared[leaf.field.path]
            count = len(value) if _has_length(value) else "no"
            if leaf.is_per_step and count != length:
                raise ValueError(
                    f"{self._whole.place(number)}: prepare gives {count} steps of "
                    f'"{printable(name)}", but the episode has {length}. It must keep the count: '
                    "leave steps out with keep=, and put what is not per step outside the group."
                )

    def run(self, stored: dict[int, Episode]) -> tuple[dict[int, Episode], dict[int, bytes]]:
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
            value, step = prepared[leaf.field.path], self._arrays.get(name)
            if step is None:
                if self._is_changed(name, value, stored):
                    extras[name] = value
            elif isinstance(value, np.ndarray) and form_of(value[0, ...]) == form_of(step):
                arrays.append(value.tobytes())
            else:  # Its shape or dtype is not the first episode's, so zeros hold its place.
                arrays.append(bytes(length * step.nbytes))
                extras[name] = value
        pickled = pickle.dumps(extras, pickle.HIGHEST_PROTOCOL) if extras else b"\0"
        return b"".join([*arrays, pickled])

    def decode(self, episodes: Array, wanted: Wanted, seeds: Seeds, allocate: Allocate) -> Decoded:
        """Like `Episodes.decode`, but with what `prepare` changed or added."""
        stored = {name: chosen for name, chosen in wanted.items() if name in self._still_read}
        records, values, is_stored = self._whole.episodes.decode(episodes, stored, seeds, allocate)
        data, at = self._memo.get(episodes, self._contents)
        for name, step in self._arrays.items():
            if chosen := wanted.get(name):
                starts = at[chosen.rows] + chosen.steps * step.nbytes
                found = gathered(data, starts, starts + step.nbytes)
                values[name] = found.view(step.dtype).reshape(len(starts), *step.shape)
            at = at + self._lengths[episodes] * step.nbytes
        if data[at].any():  # No pickle begins with a zero, and each marks its own end.
            loaded: dict[int, Any]
            loaded = {a: pickle.loads(data[a:].data) if data[a] else {} for a in set(at.tolist())}
            extras = [loaded[a] for a in at.tolist()]
            for name in {name for each in loaded.values() for name in each}.intersection(wanted):
                values[name] = _patched(values.get(name), name, wanted[name], extras)
        return records, values, is_stored

    def _contents(self, numbers: Array) -> dict[int, bytes]:
        return {n: b for some in self._whole.read(numbers) for n, b in self.run(some)[1].items()}


def _patched(
    values: Values | None, name: str, chosen: Chosen | None, extras: list[dict[str, Any]]
) -> list[Any]:
    """Return a feature's values, replacing those for which the row's extras have another."""
    rows, steps = chosen or (np.arange(len(extras)), None)
    patched = [None] * len(rows) if values is None else list(rows_of(values))
    for i, row in enumerate(rows.tolist()):
        if name in extras[row]:
            value = extras[row][name]
            patched[i] = deepcopy(value if steps is None else row_of(value, int(steps[i])))
    return patched


def _has_length(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
