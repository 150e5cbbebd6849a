"""The `Origin` spec, which gives the file and record that a sample comes from."""

from dataclasses import dataclass

import numpy as np

from ..codec.interface import NO_DATA, Allocate, Column, Kind
from ..records.records import Records
from .spec import Context, Spec
from .values import Values


@dataclass(frozen=True, eq=False, repr=False)
class Origin(Spec):
    """Reads nothing, and gives the record's place as int64 `[file, record]`. A batch is `[B, 2]`.

    `dataset.files[file]` is the file's name, and `record` counts from 0 in that file.

    Examples:
        >>> dataset = tio.TFRecordDataset("data/train-*", {"origin": tio.Origin()})
        >>> file, record = dataset[7]["origin"].tolist()
        >>> dataset.files[file], record
        ('data/train-00001-of-00002', 2)
    """

    _kind = Kind.INT64
    _stacks = True
    _is_stored = False

    def _decode(self, column: Column, context: Context) -> Values:
        return column.values.reshape(-1, 2)


def places(records: Records, allocate: Allocate) -> Column:
    """Return the column that an `Origin` decodes, as if each record held its own place."""
    pairs = allocate((len(records), 2), np.dtype(np.int64))
    pairs[:, 0], pairs[:, 1] = records.files, records.numbers
    return Column(pairs.reshape(-1), NO_DATA, np.full(len(records), 2), 2)
