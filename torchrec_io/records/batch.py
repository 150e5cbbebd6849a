"""Records in memory, each knowing where it came from."""

from collections.abc import Sequence

import numpy as np

from .. import codec
from ..codec import memory, reference
from ..codec.interface import (
    FOOTER,
    FRAMING,
    HEADER,
    NO_DATA,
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


class Records:
    """Framed records in one buffer, with no Python object for any one of them.

    The rows of `table` are each record's start and end in `data`, its file (an index into
    `names`), its number in that file, and its offset there (after inflating).

    A `pending` check is made when the records are first used, so that `parse` can make it in the
    same pass over their bytes.
    """

    def __init__(
        self, data: Array, table: Array, names: Sequence[str], pending: Check = Check.NOTHING
    ) -> None:
        self.data, self.table, self.names, self.pending = data, table, names, pending

    @property
    def starts(self) -> Array:
        return self.table[0]  # type: ignore[no-any-return]

    @property
    def ends(self) -> Array:
        return self.table[1]  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        return int((self.ends - self.starts).sum())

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
        return self.data[self.table[0, i] + HEADER : self.table[1, i] - FOOTER].tobytes()

    def place(self, i: int) -> str:
        file, number, offset = self.table[2:, i].tolist()
        return place(self.names[file], number, offset)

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
        start, end = self.table[:2, i].tolist()
        length, expected = reference.payload_length(self.data[start:end]), end - start - FRAMING
        if length == expected:
            return CorruptRecordError(f"{self.place(i)}: the payload fails its checksum. {WAY_OUT}")
        found = "a header that fails its checksum" if length is None else f"one of {length:,}"
        return CorruptRecordError(
            f"{self.place(i)}: the index has a record of {expected:,} bytes here, but the file has "
            f"{found}. If the file was rewritten, run build_index again. Otherwise: {WAY_OUT}"
        )


class Scattered(Records):
    """Records in several buffers, in an order. Those that are taken are copied into one.

    For large records this beats `join`, which would fault in as much memory again.
    """

    def __init__(self, parts: Sequence[Records], order: Array) -> None:
        table = np.concatenate([part.table for part in parts], axis=1)
        super().__init__(NO_DATA, table[:, order], parts[0].names)
        self._buffers = [part.data.data for part in parts]
        self._owners = np.arange(len(parts)).repeat(list(map(len, parts)))[order]

    def __getitem__(self, which: slice | Array) -> Records:
        table = self.table[:, which]
        taken = _end_to_end(table.copy(), self.names)
        out, places = taken.data.data, taken.starts.tolist()
        sources = zip(self._owners[which].tolist(), *table[:2].tolist(), places, strict=True)
        for owner, start, end, at in sources:
            out[at : at + end - start] = self._buffers[owner][start:end]
        return taken


def join(parts: Sequence[Records]) -> Records:
    """Copy records, in order, into one new buffer."""
    joined = _end_to_end(np.concatenate([part.table for part in parts], axis=1), parts[0].names)
    at = 0
    for part in parts:
        end = at + part.nbytes
        codec.active().gather(part.data, part.starts, part.ends, joined.data[at:end])
        at = end
    return joined


def _end_to_end(table: Array, names: Sequence[str]) -> Records:
    """Return room for these records, and change `table` to describe it."""
    sizes = table[1] - table[0]
    np.cumsum(sizes, out=table[1])
    table[0] = table[1] - sizes
    return Records(memory.empty_bytes(int(sizes.sum())), table, names)


def too_large(where: str, length: int, limit: int) -> TFRecordError:
    return TFRecordError(
        f"{where}: the record has {length:,} bytes, over the limit of {limit:,}. "
        "Raise max_record_bytes to read it."
    )
