"""A map-style dataset with a sample for each step of each episode."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ...codec.interface import Allocate, Array
from ...features import explain
from ...features.columns import Columns
from ...features.fields import Field, Schema
from ...features.seeds import Seeds, zero_seeds
from ...features.steps.episodes import Episodes, FeatureValues, Runs
from ...features.steps.items import STACKED, EmptyGroup, WindowBuffer, as_windows, window_spec
from ...features.values import Misfit, Values, row_of, rows_of
from ...plan import steps as plan
from ...records.records import Records
from ..batch.samples import Samples, Transform, decoded
from ..dataset import TFRecordDataset
from ..indexed import Indexed
from ..transfer.tensors import to_torch
from ..wrappers import identity
from . import choose
from .prepared import Prepared, SampleFeature
from .whole import WholeEpisodes
from .windows import Offsets, StepWindows, unknown_name_error

_STEPS_AT_ONCE = 1 << 15


class Steps(Indexed):
    """One sample for each step of each episode, with windows of the steps around it.

    A sample reads only the frames that it holds, so steps shuffle perfectly with no buffer. The
    first time files are opened, one verified pass over them builds the step index for that.

    `sample["window"]` has the `episode`, the `step`, the episode's `length`, and for each window a
    mask in `valid`, which is false outside the episode and where a feature gave its default.

    Args:
        episodes: A `TFRecordDataset` with a record for each episode, or a `Subset` of one.
        windows: Offsets from the step, by a feature's full path; or a function `(t, n) -> offsets`
            of the step and the episode's length, which may call `tio.rng()`.
        group: The `VarLen` and `FeatureList` features under this path are per step. None means
            all of them. Other features are passed on as they are.
        edge: Outside the episode, "repeat" gives the nearest step and "zero" gives zeros; "drop"
            has no sample for such a step. It may be a dict by feature.
        prepare: Maps a whole episode, without its images, before windows are cut. It must be
            pure, and keep the count of steps.
        keep: Given a prepared episode, returns one bool, or one for each step. Windows still see
            the steps that are not kept.
        transform: Maps one sample.

    Example:
        >>> episodes = tio.TFRecordDataset.from_tfds("robot", "train", select=["steps/action"])
        >>> steps = tio.Steps(episodes, {"steps/action": range(3)})
        >>> len(steps), steps[-2]["steps"]["action"].shape
        (9, torch.Size([3, 2]))
        >>> steps[-2]["window"]["valid"]
        {'steps/action': tensor([ True,  True, False])}
    """

    def __init__(
        self,
        episodes: TFRecordDataset | Subset[Any],
        windows: Mapping[str, Offsets] | None = None,
        *,
        group: str | None = "steps",
        edge: str | Mapping[str, str] = "repeat",
        prepare: Callable[[Any], Any] | None = None,
        keep: Callable[[Any], Any] | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.transform = transform
        self._windows = StepWindows(windows, edge)
        dataset, numbers = choose.records_of(episodes)
        features = choose.features_of(dataset, group, self._windows.names)
        self._leaves = {
            n: SampleFeature(f.field.path, f.is_per_step, f.spec) for n, f in features.items()
        }
        if prepare is None:  # Said before the index is built, which may take long.
            self._check_names()
        self._replaces = dataset._replaces
        self._source = identity(episodes)
        self._episodes = Episodes(dataset._reader, numbers, features, self._replaces)

        whole, lengths = WholeEpisodes(self._episodes), self._episodes.lengths
        self._prepared: Prepared | None = None
        if prepare is not None and (first := whole.first(self._replaces)):
            self._prepared = Prepared(whole, prepare, partial(choose.in_group, group), first)
            self._leaves = choose.with_images(self._prepared.leaves, features)
            self._check_names()
        if lengths.any():
            self._windows.learn_sizes(int(lengths.max()))
        read = self._prepared.read if self._prepared else whole.read
        self._numbering = choose.samples(
            whole, self._windows, keep, partial(read, skips=self._replaces)
        )
        self._described = Schema(self._describe())

    def _check_names(self) -> None:
        if any(leaf.path[0] == "window" for leaf in self._leaves.values()):
            raise ValueError(
                'A feature is named "window", which is where a sample has its step and its masks. '
                'Rename it, as in {"windows": Fixed(..., key="window")}.'
            )
        per_step = [name for name, leaf in self._leaves.items() if leaf.is_per_step]
        for name in self._windows.names:
            if name not in self._leaves:
                raise unknown_name_error("windows= names no per-step feature:", name, per_step)
            if name not in per_step:
                raise ValueError(
                    f'"{name}" is not per step, so it has no window. Only VarLen and FeatureList '
                    "features under group= are."
                )

    def _describe(self) -> list[Field]:
        """Return the fields of a sample, in the order in which `_decode` gives their values."""
        fields = []
        for name, (path, _, spec) in self._leaves.items():
            spec = window_spec(spec) if name in self._windows.names else spec
            feature = self._episodes.features.get(name)
            fields.append(Field(path, feature.field.key if feature else name, spec))
        paths = [("episode",), ("step",), ("length",), *(("valid", n) for n in self._windows.names)]
        fields += [Field(("window", *path), "window", STACKED) for path in paths]
        if not self._windows.names:
            fields.append(Field(("window", "valid"), "window", EmptyGroup("bool")))
        return fields

    def __len__(self) -> int:
        return len(self._numbering)

    def __repr__(self) -> str:
        episodes = len(self._episodes.lengths)
        return f"<{type(self).__name__}: {len(self):,} steps of {episodes:,} episodes>"

    def column(self, name: str) -> Any:
        """Return a small feature for all samples, after `prepare` and without its window.

        It is a tensor `[len(steps), ...]`, or a list for strings. No image is read.

        Example:
            >>> steps = tio.Steps(tio.TFRecordDataset.from_tfds("robot", "train"))
            >>> steps.column("steps/action").mean(0).shape
            torch.Size([2])
        """
        features = self._episodes.features
        small = [
            n for n in self._leaves if n not in features or not features[n].field.spec._is_image
        ]
        if name in self._leaves and name not in small:
            raise ValueError(f'"{name}" holds images. A column is for small features.')
        if name not in small:
            raise unknown_name_error("There is no column", name, small)
        parts = [
            self._column(name, np.arange(start, min(start + _STEPS_AT_ONCE, len(self))))
            for start in range(0, len(self), _STEPS_AT_ONCE)
        ]
        spec = self._leaves[name].spec
        if not parts:
            return to_torch(choose.empty_column(spec))
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        if len(arrays) == len(parts) and len({(a.shape[1:], a.dtype) for a in arrays}) == 1:
            return to_torch(spec._batch(np.concatenate(arrays), np.empty))
        try:
            return to_torch(spec._batch([row for part in parts for row in rows_of(part)], np.empty))
        except Misfit as misfit:
            records = self._episodes.records(self._numbering.locate(np.array([misfit.row]))[0])
            raise explain.misfit_error(
                records, Field((name,), name, spec), Misfit(0, misfit.problem)
            ) from None

    def _column(self, name: str, indices: Array) -> Values:
        episodes, steps = self._numbering.locate(indices)
        episodes, rows = np.unique(episodes, return_inverse=True)
        runs = Runs(rows, steps, np.ones_like(steps)) if self._leaves[name].is_per_step else None
        records, seeds = self._episodes.records(episodes), zero_seeds(len(episodes))
        found = self._read(episodes, records, {name: runs}, seeds, lambda name: np.empty)
        values = found[name].values
        if runs is not None:
            return values
        return values[rows] if isinstance(values, np.ndarray) else [row_of(values, r) for r in rows]

    def _samples(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Samples:
        decode = partial(self._decode, indices, seeds)
        return decoded(len(indices), decode, seeds, allocate, self.transform)

    def _decode(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Columns:
        episodes, steps = self._numbering.locate(indices)
        records, lengths = self._episodes.records(episodes), self._episodes.lengths[episodes]
        offsets = self._windows.offsets(steps, lengths, seeds)
        windows = {name: plan.window(steps, lengths, offsets[name]) for name in self._windows.names}
        own_step = Runs(np.arange(len(steps)), steps, np.ones_like(steps))
        wanted = {
            name: own_step if leaf.is_per_step else None for name, leaf in self._leaves.items()
        }
        for name, window in windows.items():
            wanted[name] = Runs(window.owners, window.steps, np.ones_like(window.steps))
        rooms = {
            name: WindowBuffer(allocate, len(w.steps), w.inside.size) for name, w in windows.items()
        }
        found = self._read(episodes, records, wanted, seeds, lambda name: rooms.get(name, allocate))
        columns: list[Values] = []
        for (name, leaf), field in zip(self._leaves.items(), self._described.fields, strict=False):
            values = found[name].values
            if name in windows:
                _, _, slots, inside = windows[name]
                blank = ~inside if self._windows.edges[name] == "zero" else np.zeros_like(inside)
                try:
                    values = as_windows(values, leaf.spec, slots, blank, rooms[name])
                except Misfit as misfit:
                    raise explain.misfit_error(records, field, misfit) from None
            columns.append(values)
        columns += [episodes, steps, lengths]
        columns += [window.valid(found[name].is_stored) for name, window in windows.items()]
        if not windows:
            columns.append([{} for _ in steps])
        return Columns(self._described, columns, records)

    def _read(
        self,
        episodes: Array,
        records: Records,
        wanted: Mapping[str, Runs | None],
        seeds: Seeds,
        allocator: Callable[[str], Allocate],
    ) -> dict[str, FeatureValues]:
        if self._prepared is None:
            return self._episodes.decode(records, wanted, seeds, allocator)
        stored = {name: runs for name, runs in wanted.items() if self._prepared.needs_stored(name)}
        found = self._episodes.decode(records, stored, seeds, allocator)
        return self._prepared.apply(episodes, wanted, found)

    @property
    def _schema(self) -> Schema:
        return self._described

    def _identity(self) -> object:
        return "steps", self._source, self._numbering.digest()
