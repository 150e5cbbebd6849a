"""Decodes chosen steps of chosen episodes, by the episodes' own specs."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..codec import memory
from ..codec.interface import Allocate, Array, Column, Key, Kind, Misfit, ParseError, common_count
from ..errors import FeatureError, printable
from ..records.index.steps.read import Request, StepReader
from ..records.reader import Reader
from ..records.records import Records
from ..records.spans import ramp
from . import explain, origin
from .blob import Blob
from .fields import Field
from .fixed import Fixed
from .hash import Hash
from .raw import Raw
from .scene import Scene, owners_of
from .seeds import Seeds
from .sequences import check_equally_long, count_items
from .spec import Context, Spec, first_filled
from .values import Values, row_of

_EPISODES_AT_ONCE = 4096

# Stand-in specs for values that no spec has decoded: one stacks them, and one makes a list.
STACKED, LISTED = Fixed("int64"), Raw("uint8", stack=False)


class Feature:
    """A field of the episodes, with what is needed to read it a step at a time."""

    def __init__(self, field: Field, is_per_step: bool) -> None:
        self.field, self.is_per_step = field, is_per_step
        spec = field.spec
        self.key = Key(field.key, spec._kind, spec._is_list)
        self.item = spec._step if is_per_step else None
        """The spec of one step, if steps can be decoded alone."""
        self.spec: Spec = (self.item or LISTED) if is_per_step else spec
        """The spec that batches a sample's value."""
        self.has_default = getattr(self.item, "default", None) is not None
        self.siblings = {
            name: [Key(key, Kind.INT64) for key in keys] for name, keys in field.siblings.items()
        }
        # A sequence of sequences has as many steps as the outermost has lengths.
        outer = getattr(spec, "lengths", ())[:1]
        self.counted_by = self.siblings[outer[0]] if outer else [self.key]
        self.width = 1 if outer else spec._step_width
        self.sibling_keys = [key for keys in self.siblings.values() for key in keys]
        self.own_keys = [self.key._replace(name=key) for key in field.all_keys if spec._is_stored]
        self.stored_keys = [*self.own_keys, *self.sibling_keys]
        self.needs_media = spec._is_media or spec._follows is not None


class Runs(NamedTuple):
    """Run i is `counts[i]` steps, from `firsts[i]` on, of the episode in row `rows[i]`."""

    rows: Array
    firsts: Array
    counts: Array

    @staticmethod
    def single(rows: Array, steps: Array) -> "Runs":
        return Runs(rows, steps, np.ones_like(steps))

    def steps(self) -> tuple[Array, Array]:
        """Return the row and the number of each step."""
        runs, within = ramp(self.counts)
        return self.rows[runs], self.firsts[runs] + within


Wanted: TypeAlias = Mapping[str, Runs | None]
"""For each feature to read, some runs of its steps or, with None, all its values."""


class Episodes:
    """A selection of a reader's records, as episodes. `lengths` has their counts of steps."""

    def __init__(
        self, reader: Reader, numbers: Array | None, features: Mapping[str, Feature], skips: bool
    ) -> None:
        self.features = features
        self.media = {name for name, each in features.items() if each.needs_media}
        """The features that hold images, sounds or `Encoded` values, or that follow images."""
        self._scene = Scene([feature.field for feature in features.values()])
        self._places = {name: at for at, name in enumerate(features)}
        self._reader, self._numbers = reader, numbers
        self._steps = StepReader(reader, allow_damage=skips)
        self._per_step = [feature for feature in features.values() if feature.is_per_step]
        keys = dict.fromkeys(key for feature in features.values() for key in feature.stored_keys)
        self._columns = {key: column for column, key in enumerate(keys)}
        self.lengths = np.empty(len(reader if numbers is None else numbers), np.int64)
        for start in range(0, len(self.lengths), _EPISODES_AT_ONCE):
            part = self.lengths[start : start + _EPISODES_AT_ONCE]
            part[:] = self._count(self.records(start + np.arange(len(part))))
        if len(self.lengths) and not self.lengths.any():
            self._warn_of_wrong_names()

    def records(self, episodes: Array) -> Records:
        return self._reader.locate(episodes if self._numbers is None else self._numbers[episodes])

    def _entries(self, records: Records) -> tuple[Array, Array]:
        try:
            return self._steps.entries(records, list(self._columns))
        except ParseError as error:
            raise explain.parse_error(records, error) from None

    def _count(self, records: Records) -> Array:
        """Return each record's count of steps, on which its features must agree."""
        entries, is_damaged = self._entries(records)
        for row in np.flatnonzero(is_damaged).tolist():
            warnings.warn(
                f"{records.place(row)}: the episode is damaged, so it gives no steps.", stacklevel=1
            )
        per_step = self._per_step
        counts = np.empty((len(per_step), len(records)), np.int64)
        for feature, own in zip(per_step, counts, strict=True):
            stored = entries["count"][:, [self._columns[key] for key in feature.counted_by]].max(1)
            with explain.naming(records, feature.field):
                lists = [entries["count"][:, self._columns[key]] for key in feature.own_keys]
                check_equally_long(feature.field.all_keys, lists, "values")
                own[:] = count_items(feature.field.spec, stored, feature.width)
        lengths: Array = counts.max(axis=0)
        may_lack = np.array([[feature.has_default] for feature in per_step])
        if (wrong := (counts != lengths) & ~(may_lack & (counts == 0))).any():
            row, number = np.argwhere(wrong.T)[0].tolist()
            longest = per_step[counts[:, row].argmax()]
            raise _disagreement(
                records[row : row + 1], per_step[number], counts[number, row], longest, lengths[row]
            )
        return lengths

    def _warn_of_wrong_names(self) -> None:
        """Warn if the first episode has no per-step key. Called when no episode has a step."""
        first = self.records(np.zeros(1, np.int64))
        entries, is_damaged = self._entries(first)
        has_a_key = any(entries["key"][0, self._columns[each.key]] for each in self._per_step)
        if not is_damaged[0] and not has_a_key:
            lacking = _lacking(first, self._per_step[0])
            warnings.warn(f"No episode has any steps. {lacking}", stacklevel=1)

    def decode(
        self, records: Records, wanted: Wanted, seeds: Seeds, allocate: Allocate
    ) -> tuple[dict[str, Values], dict[str, Array]]:
        """Read and decode a value for each wanted step, or else for each episode.

        For steps with a default, it also returns whether each has a value of its own.
        """
        if not wanted:
            return {}, {}
        entries, _ = self._entries(records)
        rows = np.arange(len(records))

        def request(key: Key, allocate: Allocate | None, runs: Runs | None, width: int) -> Request:
            own = entries[:, self._columns[key]]
            if runs is None:
                counts = own["count"].astype(np.int64)
                return Request(key, rows, own, np.zeros_like(rows), counts, allocate)
            own = own[runs.rows]
            counts = np.where(own["count"] > 0, runs.counts * width, 0)
            return Request(key, runs.rows, own, runs.firsts * width, counts, allocate)

        requests: dict[tuple[str, Key] | Key, Request] = {}  # A sibling's is shared by features.
        for name, runs in wanted.items():
            feature = self.features[name]
            for key in feature.sibling_keys:
                requests[key] = request(key, memory.empty, None, 1)
            for key in feature.own_keys:
                own = _for_stored(feature.field.spec, allocate)
                requests[name, key] = request(
                    key, own, runs if feature.item else None, feature.width
                )
        columns = dict(zip(requests, self._steps.read(records, [*requests.values()]), strict=True))

        def sibling(name: str) -> Column:
            return first_filled([columns[key] for key in feature.siblings[name]])

        stored: dict[str, list[Column]] = {}
        images: dict[int, tuple[Column, Array]] = {}
        for name, runs in wanted.items():
            feature = self.features[name]
            runs = runs if feature.item else None
            own_columns = [
                _by_step(feature, columns[name, key], requests[name, key], runs)
                for key in feature.own_keys
            ]
            stored[name] = own_columns or [origin.places(records, allocate)]
            if feature.field.spec._is_image:
                owners = owners_of(own_columns[0]) if runs is None else runs.steps()[0]
                images[self._places[name]] = own_columns[0], owners
        views = self._scene.decode(images, seeds, allocate)

        found, is_stored = {}, {}
        for name, runs in wanted.items():
            feature, (column, *others) = self.features[name], stored[name]
            context = Context(allocate, seeds, sibling, None, views.get(self._places[name]), others)
            with explain.naming(records, feature.field):
                if runs is not None and feature.item:
                    found[name] = _decode_steps(feature.item, column, runs, context)
                    if feature.has_default:
                        is_stored[name] = _has_value(feature.item, column)
                else:
                    found[name] = _decode_whole(feature.field.spec, column, runs, context)
        return found, is_stored


def _for_stored(spec: Spec, allocate: Allocate) -> Allocate | None:
    """Return the allocator for a feature's values before they are decoded.

    They go into the result's memory if it may be a view of them. Images need none, since they are
    decoded from where they were read.
    """
    if spec._is_image:
        return None
    return allocate if spec._stacks and not spec._is_media else memory.empty


def _by_step(feature: Feature, column: Column, request: Request, runs: Runs | None) -> Column:
    """Return the column of a request, with a row for each step if it is for runs of steps."""
    if runs is None:
        return column
    is_there = (request.counts > 0).repeat(runs.counts)
    counts = np.zeros(len(is_there), np.int64)
    counts[is_there] = column.counts if feature.key.is_list else feature.width
    return replace(column, counts=counts, width=common_count(counts), steps=None)


def _has_value(item: Spec, column: Column) -> Array:
    has_value: Array = column.counts > 0
    if isinstance(item, Blob) and not isinstance(item, Hash):
        has_value[column.counts > 0] = column.values[:, 1] > column.values[:, 0]
    return has_value


def _decode_steps(item: Spec, column: Column, runs: Runs, context: Context) -> Values:
    rows, steps = runs.steps()
    try:
        return item._decode(column, context._replace(owners=rows))
    except Misfit as misfit:
        row, step = int(rows[misfit.row]), f"step {steps[misfit.row]}"
        raise misfit.in_sequence(row, step) from misfit.__cause__


def _decode_whole(spec: Spec, column: Column, runs: Runs | None, context: Context) -> Values:
    values = spec._decode(column, context)
    if runs is None:
        return values
    rows, steps = runs.steps()
    places = zip(rows.tolist(), steps.tolist(), strict=True)
    return [row_of(row_of(values, row), step) for row, step in places]


def _lacking(episode: Records, feature: Feature) -> str:
    """Return the message for a missing feature, without its advice to pass a default."""
    missing = Misfit(0, "", missing=True)
    return str(explain.misfit_error(episode, feature.field, missing)).partition(" Pass default=")[0]


def _disagreement(
    episode: Records, feature: Feature, count: int, longest: Feature, length: int
) -> FeatureError:
    name, other = printable(feature.field.name), printable(longest.field.name)
    if count == 0:
        return FeatureError(
            f'{_lacking(episode, feature)} Yet "{other}" has {length:,} steps. Leave "{name}" out, '
            "or give the spec of its items a default, as in VarLen(Image(size=224, default=0))."
        )
    return FeatureError(
        f'{episode.place(0)}: the episode has {count:,} steps of "{name}", but {length:,} of '
        f'"{other}". Give each spec the shape of one step, as in VarLen("float32", shape=(7,)), '
        "and keep features that are not per step out of the group."
    )
