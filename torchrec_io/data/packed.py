"""A map-style dataset of rows into which records of tokens are packed."""

import copy
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from .. import codec
from ..codec import memory
from ..codec.interface import Allocate, Array
from ..errors import FeatureError, positive, printable
from ..features import dtypes, explain
from ..features.columns import Columns
from ..features.decoder import SpecDecoder
from ..features.fields import Field, Schema, flatten
from ..features.fixed import Fixed
from ..features.hash import Hash
from ..features.seeds import Seeds
from ..features.sequences import VarLen
from ..plan import packing
from ..records.records import Records
from . import whole
from .batch.samples import Transform
from .dataset import TFRecordDataset, records_of
from .indexed import Indexed, identity

_ADDED = ("segment_ids", "position_ids")


class Packed(Indexed):
    """Rows of `length` tokens, made of a dataset's records, with the ids that keep those apart.

    A row has the dataset's features, `segment_ids`, which number its pieces from 1, and
    `position_ids`, which count from 0 in each. Both are 0 on padding. The rows depend only on the
    data and these arguments, so they shuffle perfectly and resume on any number of ranks.

    Args:
        dataset: A `TFRecordDataset` or a `Subset` of one. Its features are `VarLen`s of numbers,
            which are equally long within a record.
        length: Tokens a row.
        split: True joins the records in order, and cuts them into rows. False cuts only a record
            that is longer than a row, and fills rows by best fit.
        eos: A value to put after each record, or a dict with one for each feature.
        pad: The value that fills a row, or a dict by feature.
        transform: Maps one row.

    Examples:
        >>> documents = tio.TFRecordDataset("train.tfrecord", {"tokens": tio.VarLen(torch.int64)})
        >>> row = tio.Packed(documents, 8, eos=99)[0]
        >>> row["tokens"].tolist(), row["segment_ids"].tolist()
        ([99, 0, 99, 0, 1, 99, 0, 1], [1, 2, 2, 3, 3, 3, 4, 4])
    """

    def __init__(
        self,
        dataset: TFRecordDataset | Subset[Any],
        length: int,
        *,
        split: bool = True,
        eos: Any = None,
        pad: Any = 0,
        transform: Transform | None = None,
    ) -> None:
        self._length: int = positive("length", length, required=True)
        self.transform, self._has_eos = transform, eos is not None
        source, self._numbers = records_of(dataset, "Packed")
        self._reader, self._replaces = source._reader, source._replaces
        fields = _packable(source.features)
        self._decoder = SpecDecoder(source.features)
        pads = _by_feature("pad", pad, fields, default=0)
        self._eoses = _by_feature("eos", eos, fields) if self._has_eos else pads
        self._pads = [item.repeat(self._length, axis=0) for item in pads]
        self._specs = [Fixed(row.dtype, row.shape) for row in self._pads]
        self._specs += [Fixed("int64", self._length)] * len(_ADDED)
        paths = [*(field.path for field in fields), *zip(_ADDED)]
        self._schema = Schema([*map(Field, paths, map("/".join, paths), self._specs)])

        lengths = whole.lengths(self._reader, source.features, fields[0].name, self._replaces)
        lengths = lengths if self._numbers is None else lengths[self._numbers]
        lengths += self._has_eos
        self._rows = (packing.Joined if split else packing.BestFit)(lengths, self._length)
        ends = [value.tobytes() for value in self._eoses] if self._has_eos else None
        self._settings = identity(dataset), self._length, bool(split), ends, self._rows.rows
        self._shared: dict[str, Any] | None = None

    def __len__(self) -> int:
        return self._rows.rows

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} rows of {self._length:,}>"

    def __getstate__(self) -> dict[str, Any]:
        # A fork shares the tables anyway. Workers that are spawned get them in shared memory.
        if not get_spawning_popen():
            return vars(self) | {"_shared": None}
        if self._shared is None:
            rows = copy.copy(self._rows)
            vars(rows).update({name: _Shared.of(value) for name, value in vars(rows).items()})
            self._shared = {"_rows": rows, "_numbers": _Shared.of(self._numbers), "_shared": None}
        return vars(self) | self._shared

    def _identity(self) -> object:
        return "packed", self._settings

    def _decode(self, indices: Array, seeds: Seeds, allocate: Allocate) -> Columns:
        pieces = self._rows.pieces(indices)
        numbers, places = np.unique(pieces.records, return_inverse=True)
        records = self._reader.locate(numbers if self._numbers is None else self._numbers[numbers])
        features: list[Any] = self._decoder.decode(records, seeds, memory.empty).values
        offsets = features[0].offsets
        begins, ends = offsets[places], offsets[1:][places]
        self._check(records, features, places, ends - begins + self._has_eos - pieces.lengths)

        table = np.array([pieces.owners, pieces.counts, begins + pieces.starts, ends])
        rows = [allocate((len(indices), *s.shape), dtypes.DTYPES[s.dtype]) for s in self._specs]
        engine = codec.active()
        for flat, eos, pad, out in zip(features, self._eoses, self._pads, rows, strict=False):
            engine.pack_rows(table, flat.values, eos, pad, out)
        engine.number_rows(table, self._length, *rows[-2:])
        firsts = pieces.owners.searchsorted(np.arange(len(indices)))
        return Columns(self._schema, list(rows), records[places[firsts]])

    def _check(self, records: Records, features: list[Any], places: Array, excess: Array) -> None:
        """Raise unless all of a record's features have the length that its pieces rely on."""
        first, *others = self._decoder.fields
        for field, flat in zip(others, features[1:], strict=True):
            if len(differs := np.flatnonzero(flat.offsets != features[0].offsets)):
                row = int(differs[0]) - 1
                raise FeatureError(
                    f'{records.place(row)}: "{printable(field.name)}" has {len(flat[row]):,} '
                    f'items, but "{printable(first.name)}" has {len(features[0][row]):,}. Packed '
                    "needs them equally long. Leave one out of features=."
                )
        if np.count_nonzero(excess):
            raise FeatureError(
                f'{records.place(places[excess != 0][0])}: "{printable(first.name)}" has another '
                "length than its index says. Run build_index again, with lengths=."
            )


class _Shared:
    """An array that is pickled for a worker as torch pickles a tensor: into shared memory."""

    def __init__(self, array: Array) -> None:
        self._tensor = torch.from_numpy(array)

    @staticmethod
    def of(value: Any) -> Any:
        return _Shared(value) if isinstance(value, np.ndarray) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._tensor,)


def _packable(features: Any) -> list[Field]:
    """Return the fields of a dataset's features, or raise unless all can be packed."""
    if not isinstance(features, Mapping) or not (fields := flatten(features)):
        raise TypeError('Packed needs features= like {"input_ids": tio.VarLen(torch.int64)}.')
    for field in fields:
        spec, name = field.spec, printable(field.name)
        if not isinstance(spec, VarLen) or not (
            isinstance(spec._item, Fixed | Hash) and spec._stacks
        ):
            raise TypeError(
                f'"{name}" is {spec!r}, which cannot be packed: only a VarLen of numbers can. '
                "Leave it out of features=."
            )
        if field.path[0] in _ADDED:
            raise ValueError(f'Packed adds "{name}" itself. Rename that feature, or leave it out.')
    return fields


def _by_feature(option: str, given: Any, fields: list[Field], default: Any = None) -> list[Array]:
    """Return an option's value for each field, as a sequence of one item."""
    names = [field.name for field in fields]
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name in by_name:
        if name not in names:
            raise explain.unknown_name_error(f"{option}= names no feature:", name, names)
    values = []
    for name, field in zip(names, fields, strict=True):
        item = field.spec._item  # type: ignore[attr-defined]
        try:
            if (value := by_name.get(name, default)) is None:
                raise ValueError("it has none. Give one for each feature")
            value = dtypes.exactly(value, dtypes.DTYPES[item._dtype])
            values.append(np.full((1, *item._shape), value))
        except ValueError as error:
            raise ValueError(f'Bad {option} for "{printable(name)}": {error}.') from None
    return values
