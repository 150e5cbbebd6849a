"""A batch of framed records, in memory or still in their files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.framing import FOOTER, FRAMING, HEADER, Check, Ranges, Spans, payload_length
from ..codec.interface import Allocate, Array, Parsed, Query
from ..errors import CorruptRecordError, TFRecordError, place, warn

WAY_OUT = (
    'Restore the file, or read past the damage with TFRecordStream(on_error="skip"). '
    "`torchrec-io verify` lists every damaged place."
)

# The rows of a table. `Engine.locate` fills the first four.
FILE, NUMBER, OFFSET, SIZE, BUFFER, START = ROWS = range(6)
_UNREAD = -1


class RecordSource(Protocol):
    """Reads records that are still in their files."""

    def admit(self, records: "Records") -> tuple[Ranges, Check] | None:
        """Prepare to read the records, or raise if they must not be read.

        If an engine can read them by itself, returns where they are and what it must check.
        """

    def read_into(self, records: "Records") -> None:
        """Fill `records.data`, and make the pending check."""


def _row(row: int, meaning: str) -> Any:
    return property(lambda records: records.table[row], doc=meaning)


@dataclass(eq=False, slots=True)
class Records:
    """Framed records, with no Python object for any one of them.

    Choosing and joining records moves none of their bytes. Those are read, brought together and
    checked when they are first used, so that `parse` can do it all in one pass.
    """

    table: Array
    """A column for each record. The properties are its rows."""
    names: Sequence[str]
    buffers: list[Array]
    """What holds the records that have been read."""
    source: RecordSource | None = None
    """What reads the others."""
    pending: Check = Check.NOTHING
    """The check that is still to be made."""

    files = _row(FILE, "Each record's file, as an index into `names`.")
    numbers = _row(NUMBER, "Each record's number in its file.")
    offsets = _row(OFFSET, "Where each record begins in its file, after inflating.")
    sizes = _row(SIZE, "Each record's size, with its framing.")
    starts = _row(START, "Where each record begins in its buffer.")

    @staticmethod
    def join(parts: "Sequence[Records]") -> "Records":
        """Return the records of several parts, in turn."""
        if len(parts) == 1:
            return parts[0]
        table = np.concatenate([part.table for part in parts], axis=1)
        firsts = np.cumsum([0, *(len(part.buffers) for part in parts[:-1])])
        table[BUFFER] += firsts.repeat(list(map(len, parts))) * (table[BUFFER] != _UNREAD)
        buffers = [buffer for part in parts for buffer in part.buffers]
        source = next((part.source for part in parts if part.source is not None), None)
        return Records(table, parts[0].names, buffers, source, max(p.pending for p in parts))

    @staticmethod
    def unread(
        table: Array, names: Sequence[str], source: RecordSource, pending: Check
    ) -> "Records":
        """Return records that `source` will read when they are used."""
        table[BUFFER:] = _UNREAD
        return Records(table, names, [], source, pending)

    @property
    def data(self) -> Array:
        """The one buffer that holds all the records, as it does after `load`."""
        (buffer,) = self.buffers
        return buffer

    @property
    def ends(self) -> Array:
        return self.starts + self.sizes  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, which: slice | Array) -> "Records":
        table = np.ascontiguousarray(self.table[:, which])
        return Records(table, self.names, self.buffers, self.source, self.pending)

    def parse(self, query: Query, allocate: Allocate) -> Parsed:
        """Return the values of the query's keys. A sound record that misfits is a `ParseError`."""
        found: tuple[Ranges | Spans, Check] | None = None
        if self.source is not None and not self.buffers:
            found = self.source.admit(self)
        if found is None:
            self._bring_together()
            found = Spans(self.data, self.starts, self.ends), self.pending
        if parsed := codec.active().try_parse(*found, query, allocate):
            return parsed
        self.load()
        return codec.active().parse(Spans(self.data, self.starts, self.ends), query, allocate)

    def load(self) -> None:
        """Have the records in `data`, checked."""
        self._bring_together()
        if self.pending:
            self.verify(self.pending)

    def compacted(self) -> "Records":
        """Return the same records in a new buffer, which keeps no other records in memory."""
        buffers, table = self.buffers, self.table
        if self.source is not None and not buffers:
            self.source.admit(self)
            whole = self._in_new_buffer()
            self.source.read_into(whole)
            whole.pending = Check.NOTHING
            return whole
        if (is_unread := table[BUFFER] == _UNREAD).any():
            rest = replace(self[is_unread], buffers=[], pending=Check.NOTHING).compacted()
            table = table.copy()
            table[BUFFER, is_unread], table[START, is_unread] = len(buffers), rest.starts
            buffers = [*buffers, rest.data]
        whole, ends = self._in_new_buffer(), table[START] + table[SIZE]
        codec.active().collect(buffers, table[BUFFER], table[START], ends, whole.data, 1)
        return whole

    def _in_new_buffer(self) -> "Records":
        table = self.table.copy()
        table[BUFFER], table[START] = 0, self.sizes.cumsum() - self.sizes
        buffer = memory.empty_bytes(self.nbytes, reach=1)
        return Records(table, self.names, [buffer], None, self.pending)

    def _bring_together(self) -> None:
        if self.source is not None or len(self.buffers) != 1:
            whole = self.compacted()
            self.table, self.buffers = whole.table, whole.buffers
            self.source, self.pending = None, whole.pending

    def payload(self, i: int) -> bytes:
        self.load()
        start, size = self.table[START, i], self.table[SIZE, i]
        return self.data[start + HEADER : start + size - FOOTER].tobytes()

    def origin(self, i: int) -> tuple[str, int, int]:
        """Return a record's file, its number in that, and its offset."""
        return self.names[self.files[i]], int(self.numbers[i]), int(self.offsets[i])

    def place(self, i: int) -> str:
        return place(*self.origin(i))

    def verify(self, level: Check = Check.PAYLOADS) -> None:
        """Raise for the first record that fails a checksum."""
        bad = codec.active().check(self.data, self.starts, self.ends, level)
        if bad is not None:
            raise self.damage(bad)
        self.pending = Check.NOTHING

    def sift(self) -> tuple["Records", list[int]]:
        """Return the records that pass their checksums, and the positions of the others."""
        damaged: list[int] = []
        check, ends, at = codec.active().check, self.ends, 0
        while (i := check(self.data, self.starts[at:], ends[at:], Check.PAYLOADS)) is not None:
            damaged.append(at + i)
            at += i + 1
        return self[np.delete(np.arange(len(self)), damaged)] if damaged else self, damaged

    def damage(self, i: int) -> CorruptRecordError:
        """Return the error for a record that failed its check."""
        start, end = int(self.starts[i]), int(self.ends[i])
        length, expected = payload_length(self.data[start:end]), end - start - FRAMING
        if length == expected:
            return CorruptRecordError(f"{self.place(i)}: the payload fails its checksum. {WAY_OUT}")
        found = "a header that fails its checksum" if length is None else f"one of {length:,}"
        return CorruptRecordError(
            f"{self.place(i)}: the index has a record of {expected:,} bytes here, but the file has "
            f"{found}. If the file was rewritten, run build_index again. Otherwise: {WAY_OUT}"
        )


def warn_of(action: str, error: TFRecordError) -> None:
    """Warn that `on_error` has skipped or replaced a record."""
    warn(f"{action}: {without_advice(error)}")


def without_advice(error: Exception | str) -> str:
    return str(error).removesuffix(WAY_OUT).rstrip()


def too_large(where: str, length: int, limit: int) -> TFRecordError:
    return TFRecordError(
        f"{where}: the record has {length:,} bytes, over the limit of {limit:,}. "
        "Raise max_record_bytes to read it."
    )
