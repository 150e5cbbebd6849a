"""A map-style dataset with a sample for each step of each episode."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import Subset

from ...codec.interface import Allocate, Array, Misfit
from ...errors import positive, printable
from ...features import explain
from ...features.columns import Columns
from ...features.explain import unknown_name_error
from ...features.fields import Field, Schema, flatten
from ...features.seeds import Seeds, zero_seeds
from ...features.steps import STACKED, Episodes, Feature
from ...features.values import Values, joined, row_of
from ...records.index.steps.read import Chosen
from ..batch.samples import Transform
from ..dataset import TFRecordDataset, records_of
from ..indexed import Indexed, identity
from ..transfer.tensors import to_torch
from .prepared import Prepared, WholeEpisodes
from .selection import StepSelection, kept_steps
from .windows import EmptyGroup, Offsets, StepWindows, arrange, window, window_spec

Group: TypeAlias = str | Sequence[str] | None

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
            all of them, and a list names them by their full paths. Others are passed on whole.
        edge: Outside the episode, "repeat" gives the nearest step and "zero" gives zeros; "drop"
            has no sample for such a step. It may be a dict by feature.
        prepare: Maps a whole episode, without its `Image`, `Audio` and `Encoded` features, before
            windows are cut. It must be pure, and keep the count of steps.
        keep: Given a prepared episode, returns one bool, one for each step, or a slice. Windows
            still see the steps that are not kept, unless `trim` is set.
        trim: Cuts the steps that `keep` rejects out of the episode, before windows are cut.
        per_episode: Gives each episode that has a sample exactly this many. Each draws its step
            at random, anew each epoch.
        transform: Maps one sample.

    Examples:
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
        group: Group = "steps",
        edge: str | Mapping[str, str] = "repeat",
        prepare: Callable[[Any], Any] | None = None,
        keep: Callable[[Any], Any] | None = None,
        trim: bool = False,
        per_episode: int | None = None,
        transform: Transform | None = None,
    ) -> None:
        self.transform = transform
        per_episode = positive("per_episode", per_episode)
        self._windows = StepWindows(windows, edge)
        dataset, numbers = records_of(episodes, "Steps")
        features = _features_of(dataset, group, self._windows.names)
        self._leaves = features
        """The features of a sample, which are stored or made by `prepare`."""
        if prepare is None:  # Said before the index is built, which may take long.
            self._check_names(group, features)
        self._replaces = dataset._replaces
        self._source = identity(episodes)
        self._episodes = Episodes(dataset._reader, numbers, features, self._replaces)

        whole, lengths = WholeEpisodes(self._episodes), self._episodes.lengths
        self._decoder: Episodes | Prepared = self._episodes
        read = partial(whole.read, np.flatnonzero(lengths), self._replaces)
        seen = read()
        if prepare is not None and (some := next(read(), None)):
            self._decoder = prepared = Prepared(whole, prepare, partial(_in_group, group), some)
            self._leaves = _with_media(prepared.leaves, features)
            self._check_names(group, features)
            seen = (prepared.run(some)[0] for some in seen)
        kept = None if keep is None else kept_steps(keep, whole, seen)
        self._selection = StepSelection(lengths, self._windows, kept, trim, per_episode)
        self._schema = Schema(self._describe())
        self._specs = [field.spec for field in self._schema.fields]

    def _check_names(self, group: Group, stored: Collection[str]) -> None:
        if any(leaf.field.path[0] == "window" for leaf in self._leaves.values()):
            raise ValueError(
                'A feature is named "window", which is where a sample has its step and its masks. '
                'Rename it, as in {"windows": Fixed(..., key="window")}.'
            )
        per_step = [name for name, leaf in self._leaves.items() if leaf.is_per_step]
        known = list(dict.fromkeys([*stored, *self._leaves]))
        for name in _listed(group):
            if name not in known:
                raise unknown_name_error("group= names no feature:", name, known)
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
        windowed = self._windows.names
        fields = [
            leaf.field._replace(spec=window_spec(leaf.spec) if name in windowed else leaf.spec)
            for name, leaf in self._leaves.items()
        ]
        paths = [("episode",), ("step",), ("length",), *(("valid", name) for name in windowed)]
        fields += [Field(("window", *path), "window", STACKED) for path in paths]
        if not windowed:
            fields.append(Field(("window", "valid"), "window", EmptyGroup("bool")))
        return fields

    def __len__(self) -> int:
        return len(self._selection)

    def __repr__(self) -> str:
        episodes = len(self._episodes.lengths)
        return f"<{type(self).__name__}: {len(self):,} steps of {episodes:,} episodes>"

    def column(self, name: str) -> Any:
        """Return a small feature for all samples, after `prepare` and without its window.

        It is a tensor `[len(steps), ...]`, or a list for strings. No image is read.

        Examples:
            >>> steps = tio.Steps(tio.TFRecordDataset.from_tfds("robot", "train"))
            >>> steps.column("steps/action").mean(0).shape
            torch.Size([2])
        """
        if (leaf := self._leaves.get(name)) is None:
            small = [other for other, each in self._leaves.items() if not each.needs_media]
            raise unknown_name_error("There is no column", name, small)
        if leaf.needs_media:
            raise ValueError(
                f'"{name}" holds images or other encoded values, or follows them. A column is for '
                "small features."
            )
        if self._selection.per_episode and leaf.is_per_step:
            raise ValueError(
                f'With per_episode=, samples draw their steps anew, so "{name}" has no column. '
                "Take it from a Steps without per_episode=."
            )
        parts = [self._column(name, start) for start in range(0, len(self), _STEPS_AT_ONCE)]
        spec = leaf.spec
        if not parts:
            return to_torch(spec._no_items() if spec._stacks else [])
        try:
            return to_torch(spec._batch(joined(parts), np.empty))
        except Misfit as misfit:
            episode, _ = self._selection.locate(np.array([misfit.row]), zero_seeds(1))
            records, misfit.row = self._episodes.records(episode), 0
            raise explain.misfit_error(records, Field((name,), name, spec), misfit) from None

    def _column(self, name: str, start: int) -> Values:
        indices = np.arange(start, min(start + _STEPS_AT_ONCE, len(self)))
        episodes, steps = self._selection.locate(indices, zero_seeds(len(indices)))
        steps = self._selection.stored(episodes, steps)
        episodes, rows = np.unique(episodes, return_inverse=True)
        chosen = Chosen(rows, steps) if self._leaves[name].is_per_step else None
        seeds = zero_seeds(len(episodes))
        values = self._decoder.decode(episodes, {name: chosen}, seeds, np.empty)[1][name]
        if chosen is not None:
            return values
        return values[rows] if isinstance(values, np.ndarray) else [row_of(values, r) for r in rows]

    def _decode(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Columns:
        episodes, steps = self._selection.locate(indices, seeds)
        lengths = self._selection.lengths[episodes]
        offsets = self._windows.offsets(steps, lengths, seeds)
        own_step = Chosen(np.arange(len(steps)), self._selection.stored(episodes, steps))
        wanted = {name: own_step if f.is_per_step else None for name, f in self._leaves.items()}
        masks = {}
        for name in self._windows.names:
            nearest, masks[name] = window(steps, lengths, offsets[name])
            rows = own_step.rows.repeat(nearest.shape[1])
            stored = self._selection.stored(episodes[rows], nearest.ravel())
            wanted[name] = Chosen(rows, stored)
        records, found, is_stored = self._decoder.decode(episodes, wanted, seeds, allocate)
        for name, inside in masks.items():
            leaf = self._leaves[name]
            with explain.naming(records, leaf.field):
                found[name] = arrange(found[name], inside, leaf.spec, self._windows.edges[name])
            if name in is_stored:
                inside &= is_stored[name].reshape(inside.shape)
        columns = [*map(found.__getitem__, self._leaves), episodes, steps, lengths]
        columns += masks.values() or [[{} for _ in steps]]
        return Columns(self._schema, columns, records)

    def _identity(self) -> object:
        return "steps", self._source, self._selection.digest()


def _in_group(group: Group, name: str) -> bool:
    if isinstance(group, str):
        return name.startswith(group.rstrip("/") + "/")
    return group is None or name in group


def _listed(group: Group) -> Sequence[str]:
    return () if group is None or isinstance(group, str) else group


def _features_of(
    dataset: TFRecordDataset, group: Group, windowed: Collection[str]
) -> dict[str, Feature]:
    """Return the dataset's features by their full paths, each marked as per step or not."""
    if not isinstance(dataset.features, Mapping):
        raise TypeError("Steps needs episodes whose features= is a dict of specs.")
    listed = _listed(group)
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise TypeError(f"group must be a path, a list of full paths or None, not {group!r}.")
    features, fields = {}, flatten(dataset.features)
    listed_keys = {field.key for field in fields if field.name in listed}
    for field in fields:
        if (name := field.name) in features:
            raise ValueError(f'Two features have the path "{printable(name)}". Rename one.')
        # A goal frame is a second spec on a per-step key, and may have any name.
        has_key = field.key in listed_keys or _in_group(group, field.key)
        belongs = _in_group(group, name) or (name in windowed and has_key)
        if name in listed and not field.spec._is_sequence:
            raise ValueError(f'group= names "{name}", which is no VarLen or FeatureList.')
        features[name] = Feature(field, belongs and field.spec._is_sequence)
    if not any(feature.is_per_step for feature in features.values()):
        where = f' under "{group}/"' if isinstance(group, str) else f" among {group}"
        where = "" if group is None else where
        advice = where and " Name their group or list them with group=, or pass group=None for all."
        raise ValueError(
            f"The episodes have no VarLen or FeatureList{where}, so they have no steps. Their "
            f"features are: {printable(', '.join(features))}.{advice}"
        )
    return features


def _with_media(prepared: dict[str, Feature], features: dict[str, Feature]) -> dict[str, Feature]:
    """Add the images, sounds and so on, which `prepare` never sees. Keeps the stored order."""
    leaves = {}
    for name, feature in features.items():
        if feature.needs_media:
            if any(f"{n}/".startswith(f"{name}/") or name.startswith(f"{n}/") for n in prepared):
                raise ValueError(
                    f'prepare returns a value where the images or other encoded values "{name}" '
                    "go. Rename it."
                )
            leaves[name] = feature
        elif name in prepared:
            leaves[name] = prepared[name]
    return leaves | prepared
