"""Decodes chosen steps of chosen episodes, by the episodes' own specs."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from ..codec import memory
from ..codec.interface import Allocate, Array, Column, Key, Kind, Misfit, ParseError
from ..errors import FeatureError, printable, warn
from ..records.index.steps.format import StepIndex
from ..records.index.steps.read import Chosen, Request, StepReader
from ..records.reader import Reader
from ..records.records import Records
from ..storage.cache import healing
from . import explain, origin
from .blob import Blob
from .fields import Field
from .fixed import Fixed
from .hash import Hash
from .raw import Raw
from .scene import Scene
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
        self.field, self.is_per_step, self.keys = field, is_per_step, field.keys
        spec = field.spec
        self.item = spec._step if is_per_step else None
        """The spec of one step, if steps can be decoded alone."""
        self.spec: Spec = (self.item or LISTED) if is_per_step else spec
        """The spec that batches a sample's value."""
        self.has_default = getattr(self.item, "default", None) is not None
        self.needs_media = spec._is_media or spec._follows is not None
        """Whether it holds images, sounds or `Encoded` values, or follows images."""

    def count_steps(self, counts: Mapping[Key, Array]) -> Array:
        """Return each record's count of steps, given its count of values under each key."""
        spec = self.field.spec
        check_equally_long(spec._keys, [counts[key] for key in self.keys], "values")
        # A sequence of sequences has as many steps as the outermost has lengths.
        if lengths := getattr(spec, "lengths", ()):
            outermost = [counts[Key(name, Kind.INT64)] for name in self.field.siblings[lengths[0]]]
            return np.max(outermost, axis=0)  # type: ignore[no-any-return]
        return count_items(spec, counts[self.keys[0]], spec._step_width)


Wanted: TypeAlias = Mapping[str, Chosen | None]
"""For each feature to read, some of its steps or, with None, all its values."""
Decoded: TypeAlias = tuple[Records, dict[str, Values], dict[str, Array]]
"""The records, the features' values and, for steps with a default, which have their own value."""


class Episodes:
    """A selection of a reader's records, as episodes. `lengths` has their counts of steps."""

    def __init__(
        self, reader: Reader, numbers: Array | None, features: Mapping[str, Feature], skips: bool
    ) -> None:
        self.features = features
        self._scene = Scene([feature.field for feature in features.values()])
        self._reader, self._numbers = reader, numbers
        self._indexer = reader.indexer.for_kind(StepIndex, allow_damage=skips)
        self._steps = StepReader(reader, self._indexer)
        self._per_step = [feature for feature in features.values() if feature.is_per_step]
        self.lengths = np.empty(len(reader if numbers is None else numbers), np.int64)
        for start in range(0, len(self.lengths), _EPISODES_AT_ONCE):
            part = self.lengths[start : start + _EPISODES_AT_ONCE]
            part[:] = self._count(self.records(start + np.arange(len(part))))
        if len(self.lengths) and not self.lengths.any():
            first, keys = self.records(np.array([0])), [each.keys[0] for each in self._per_step]
            entries, is_damaged = healing(lambda: self._steps.entries(first, keys), self._reopen)
            if not is_damaged[0] and not entries["key"].any():  # The names may be wrong.
                warn(f"No episode has any steps. {_lacking(first, self._per_step[0])}")

    def _reopen(self, is_last: bool) -> None:
        self._steps = StepReader(self._reader, self._indexer)

    def records(self, episodes: Array) -> Records:
        return self._reader.locate(episodes if self._numbers is None else self._numbers[episodes])

    def _count(self, records: Records) -> Array:
        """Return each record's count of steps, on which its features must agree."""
        keys = [key for f in self.features.values() for key in f.keys + f.field.sibling_keys]
        try:
            entries, is_damaged = healing(lambda: self._steps.entries(records, keys), self._reopen)
        except ParseError as error:
            raise explain.parse_error(records, error) from None
        for row in np.flatnonzero(is_damaged).tolist():
            warn(f"{records.place(row)}: the episode is damaged, so it gives no steps.")
        per_step, stored = self._per_step, dict(zip(keys, entries["count"].T, strict=True))
        counts = np.empty((len(per_step), len(records)), np.int64)
        for feature, own in zip(per_step, counts, strict=True):
            with explain.naming(records, feature.field):
                own[:] = feature.count_steps(stored)
        lengths: Array = counts.max(axis=0)
        may_lack = np.array([[feature.has_default] for feature in per_step])
        if (wrong := (counts != lengths) & ~(may_lack & (counts == 0))).any():
            row, number = np.argwhere(wrong.T)[0].tolist()
            longest = per_step[counts[:, row].argmax()]
            raise _disagreement(
                records[row : row + 1], per_step[number], counts[number, row], longest, lengths[row]
            )
        return lengths

    def decode(self, episodes: Array, wanted: Wanted, seeds: Seeds, allocate: Allocate) -> Decoded:
        """Read and decode a value for each wanted step, or else for each episode."""
        records = self.records(episodes)
        if not wanted:
            return records, {}, {}
        requests: dict[tuple[str, int] | str, Request] = {}  # A sibling's is shared by features.
        for name, chosen in wanted.items():
            feature = self.features[name]
            spec, chosen = feature.field.spec, chosen if feature.item else None
            requests |= {key.name: Request(key) for key in feature.field.sibling_keys}
            rest = chosen, spec._step_width, _for_stored(spec, allocate)
            requests |= {(name, i): Request(key, *rest) for i, key in enumerate(feature.keys)}
        read = healing(lambda: self._steps.columns(records, [*requests.values()]), self._reopen)
        columns = dict(zip(requests, read, strict=True))
        images, rows = {}, np.arange(len(records))
        for name in wanted:
            if (path := self.features[name].field.path) in self._scene.images:
                chosen = requests[name, 0].chosen
                images[path] = columns[name, 0], chosen.rows if chosen else rows
        views = self._scene.decode(images, seeds, allocate)

        def sibling(name: str) -> Column:
            return first_filled([columns[key] for key in feature.field.siblings[name]])

        found, is_stored = {}, {}
        for name, chosen in wanted.items():
            feature = self.features[name]
            stored = [columns[name, i] for i in range(len(feature.keys))]
            column, *others = stored or [origin.places(records, allocate)]
            context = Context(allocate, seeds, rows, sibling, views.get(feature.field.path), others)
            with explain.naming(records, feature.field):
                found[name] = _decode(feature, column, chosen, context)
            if chosen and feature.has_default:
                is_stored[name] = _has_value(feature.spec, column)
        return records, found, is_stored


def _for_stored(spec: Spec, allocate: Allocate) -> Allocate | None:
    """Return the allocator for a feature's values before they are decoded.

    They go into the result's memory if it may be a view of them. Images need none, since they are
    decoded from where they were read.
    """
    if spec._is_image:
        return None
    return allocate if spec._stacks and not spec._is_media else memory.empty


def _has_value(item: Spec, column: Column) -> Array:
    has_value: Array = column.counts > 0
    if isinstance(item, Blob) and not isinstance(item, Hash):
        has_value[column.counts > 0] = column.values[:, 1] > column.values[:, 0]
    return has_value


def _decode(feature: Feature, column: Column, chosen: Chosen | None, context: Context) -> Values:
    if chosen is None:
        return feature.field.spec._decode(column, context)
    if feature.item is None:  # Its steps can only be decoded all together.
        values = feature.field.spec._decode(column, context)
        return [row_of(row_of(values, row), step) for row, step in zip(*chosen, strict=True)]
    try:
        return feature.item._decode(column, context._replace(owners=chosen.rows))
    except Misfit as misfit:
        row, step = int(chosen.rows[misfit.row]), f"step {chosen.steps[misfit.row]}"
        raise misfit.in_sequence(row, step) from misfit.__cause__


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
