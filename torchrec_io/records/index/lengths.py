"""The length index: how much of one feature each of a shard's records holds (docs/formats.md).

It needs no spec, so `build_index` can write it, and a dataset works its own lengths out from it.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ...codec import memory
from ...codec.interface import Array, Key, Kind, ParseError, Query
from ...errors import FeatureError, printable, warn
from ...storage.files import Source
from ...storage.progress import Report
from ..records import Records
from ..scanner import Scanner
from .format import BODY, Index, digest, encode
from .scan import measure_records

VALUES, STEPS, BYTES = range(3)
"""The columns: a feature's count of values, a feature list's of steps, and the values' bytes."""

Measure = Callable[[Records], Array]
"""Returns the three columns for some records, as int32 `[3, records]`."""

_COUNT = np.dtype("<i4")


class LengthIndex(Index):
    """An index that has the three columns after its offsets. `of` gives one feature's kind."""

    magic = b"TIOSIZES"

    @staticmethod
    def of(name: str, measure: Measure | None = None) -> type["LengthIndex"]:
        """Return the kind of index that counts the key `name`, or whose `measure` has that name."""

        class Named(LengthIndex):
            suffix = f"lengths-{digest(name)}.index"
            build = staticmethod(partial(_build, measure or partial(_counts, name, [None])))

        return Named

    def has_expected_size(self) -> bool:
        return self.file.size == self._column_at(BYTES + 1)

    def column(self, column: int) -> Array:
        size = _COUNT.itemsize * self.header.records
        return np.frombuffer(self.read(self._column_at(column), size), _COUNT)

    def _column_at(self, column: int) -> int:
        return BODY + 8 + (8 + _COUNT.itemsize * column) * self.header.records


def warn_if_absent(name: str, indexes: Iterable[LengthIndex]) -> None:
    """Warn if there are records, but none has a value or a step under this name."""
    has_records = False
    for index in indexes:
        if index.column(VALUES).any() or index.column(STEPS).any():
            return
        has_records |= index.header.records > 0
    if has_records:
        warn(
            f'No record has any value of "{printable(name)}", so all its lengths are 0. '
            "`torchrec-io inspect` lists the features."
        )


def _build(
    measure: Measure, shard: Source, limit: int, allow_damage: bool, report: Report
) -> bytes:
    """Return a shard's length index. A damaged record, if allowed, holds nothing."""
    offsets, found = measure_records(Scanner(shard, limit), allow_damage, report, measure)
    columns, damaged = np.zeros((3, len(offsets) - 1), _COUNT), len(offsets) - 1
    for numbers, own in found:
        columns[:, numbers], damaged = own, damaged - len(numbers)
    return encode(shard, offsets, damaged, LengthIndex.magic, [columns.tobytes()])


def _counts(name: str, last: list[Query | None], records: Records) -> Array:
    """Count a key of any kind. `last` keeps the query that worked, as the next one to try."""
    query = last[0] or Query([Key(name, Kind.INT64), Key(name, Kind.INT64, is_list=True)])
    tried = set(query.keys)
    while True:
        try:
            plain, listed = records.parse(query, memory.empty).columns
            break
        except ParseError as error:
            other = error.key._replace(kind=error.found) if error.key and error.found else None
            if other is None or other in tried:
                problem = f'"{printable(name)}" changes its kind' if other else "it is no Example"
                place = records.place(error.record)
                raise FeatureError(f"{place}: the record has no length, as {problem}.") from None
            tried.add(other)
            query = Query(other if key == error.key else key for key in query.keys)
    last[0], sizes = query, np.zeros(len(records), np.int64)
    if query.keys[0].kind is Kind.BYTES:
        ends = np.concatenate([[0], np.diff(plain.values).ravel().cumsum()])
        sizes = np.diff(ends[plain.counts.cumsum()], prepend=0)
    return np.array([plain.counts, listed.steps, sizes], _COUNT)
