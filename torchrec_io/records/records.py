"""Records in memory, each knowing where it came from."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import codec
from ..codec import memory, reference
from ..codec.interface import (
    FOOTER,
    FRAMING,
    HEADER,
    Allocate,
    Array,
    Check,
    InFiles,
    InMemory,
    Parsed,
    Query,
)
from ..errors import CorruptRecordError, TFRecordError, place

WAY_OUT = (
    'Restore the file, or read past the damage with TFRecordStream(on_error="skip"). '
    "`torchrec-io verify` lists every damaged place."
)

_SCRATCH = 1 << 18

START, END, FILE, NUMBER, OFFSET = ROWS = range(5)


def _row(row: int, meaning: str) -> Any:
    return property(lambda records: records.table[row], doc=meaning)


class Records:
    """Framed records in one buffer, with no Python object for any one of them.

    The properties are rows of one `table`, so that choosing records takes one NumPy call.

    A `pending` check is made when the records are first used, so that `parse` can make it in the
    same pass over their bytes.
    """

    def __init__(
        self, data: Array, table: Array, names: Sequence[str], pending: Check = Check.NOTHING
    ) -> None:
        self.data, self.table, self.names, self.pending = data, table, names, pending

    starts = _row(START, "Where each begins in `data`.")
    ends = _row(END, "Where each ends in `data`.")
    files = _row(FILE, "Each one's file, as an index into `names`.")
    numbers = _row(NUMBER, "Each one's number in its file.")
    offsets = _row(OFFSET, "Where each begins in its file, after inflating.")

    @property
    def sizes(self) -> Array:
        return self.ends - self.starts  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, which: slice | Array) -> "Records":
        table = np.ascontiguousarray(self.table[:, which])
        return Records(self.data, table, self.names, self.pending)

    def parse(self, query: Query, allocate: Allocate) -> Parsed:
        """Raises `ParseError` for a record that is sound but does not fit the query."""
        if parsed := codec.active().try_parse(self._source(), self.pending, query, allocate):
            return parsed
        self.load()
        return reference.parse(self.data, self.starts, self.ends, query, allocate)

    def _source(self) -> InMemory | InFiles:
        return InMemory(self.data, self.starts, self.ends)

    def load(self) -> None:
        """Have the records in `data`, checked."""
        if self.pending:
            self.verify(self.pending)

    def payload(self, i: int) -> bytes:
        self.load()
        return self.data[self.table[START, i] + HEADER : self.table[END, i] - FOOTER].tobytes()

    def place(self, i: int) -> str:
        return place(self.names[self.files[i]], int(self.numbers[i]), int(self.offsets[i]))

    def verify(self, level: Check = Check.PAYLOADS) -> None:
        """Raise for the first record that fails a checksum."""
        bad = codec.active().check(self.data, self.starts, self.ends, level)
        if bad is not None:
            raise self.damage(bad)
        self.pending = Check.NOTHING

    def sift(self) -> tuple["Records", list[int]]:
        """Return the records that pass their checksums, and the positions of the others."""
        damaged: list[int] = []
        check, at = codec.active().check, 0
        while (i := check(self.data, self.starts[at:], self.ends[at:], Check.PAYLOADS)) is not None:
            damaged.append(at + i)
            at += i + 1
        return self[np.delete(np.arange(len(self)), damaged)] if damaged else self, damaged

    def damage(self, i: int) -> CorruptRecordError:
        """Word the error for a record that failed its check."""
        start, end = int(self.starts[i]), int(self.ends[i])
        length, expected = reference.payload_length(self.data[start:end]), end - start - FRAMING
        if length == expected:
            return CorruptRecordError(f"{self.place(i)}: the payload fails its checksum. {WAY_OUT}")
        found = "a header that fails its checksum" if length is None else f"one of {length:,}"
        return CorruptRecordError(
            f"{self.place(i)}: the index has a record of {expected:,} bytes here, but the file has "
            f"{found}. If the file was rewritten, run build_index again. Otherwise: {WAY_OUT}"
        )


def room_for(records: Records) -> Records:
    """Return the same records, end to end in a new buffer that is yet to be filled."""
    table, sizes = records.table.copy(), records.sizes
    np.cumsum(sizes, out=table[END])
    table[START] = table[END] - sizes
    return Records(memory.empty_bytes(int(sizes.sum()), reach=1), table, records.names)


def scratch_for(count: int, largest: int) -> Array:
    """Return the scratch space for `InFiles`: for the largest record, or for many small ones."""
    return memory.empty_bytes(max(largest, min(_SCRATCH, largest * count)))


def warn_of(action: str, error: TFRecordError) -> None:
    """Say what `on_error` has done about a record."""
    warnings.warn(f"{action}: {without_advice(error)}", stacklevel=1)


def without_advice(error: Exception | str) -> str:
    return str(error).removesuffix(WAY_OUT).rstrip()


def too_large(where: str, length: int, limit: int) -> TFRecordError:
    return TFRecordError(
        f"{where}: the record has {length:,} bytes, over the limit of {limit:,}. "
        "Raise max_record_bytes to read it."
    )
