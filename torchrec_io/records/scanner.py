"""Reading one file from front to back."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.interface import FRAMING, HEADER, NO_DATA, Array
from ..codec.reference import payload_length
from ..errors import CorruptRecordError, place
from ..storage import compression, kinds
from ..storage.files import LocalFile, Source
from . import resync
from .records import BUFFER, FILE, NUMBER, OFFSET, ROWS, SIZE, START, WAY_OUT, Records, too_large

MAX_RECORD_BYTES = 2**31

_SEARCH = 1 << 24  # How far past a damaged header to look at once.
_WORTH_A_CALL = 1 << 14  # Smaller records are read more quickly many at a time.
_MAX_CACHED = 4096


class Scanner:
    """Frames the records of a plain or compressed file, checking their headers.

    Payload checksums are left to the caller, who may never need the record. Where the framing is
    damaged, `take` and `skip` first return the records before the damage and then raise; `recover`
    moves on. A damaged stretch counts as one record.

    Attributes:
        number: The number of the next record.
        offset: Where it begins, after inflating.
        seems_cached: Whether `take_cached` is still worth trying.
    """

    def __init__(
        self,
        source: Source,
        max_record_bytes: int = MAX_RECORD_BYTES,
        *,
        number: int = 0,
        offset: int = 0,
    ) -> None:
        self.source = source
        self.number, self.offset = number, offset
        self.compression = compression.detect(source.head)
        is_large = (payload_length(source.head) or 0) >= _WORTH_A_CALL
        self.seems_cached = is_large and isinstance(source, LocalFile)
        self._limit = max_record_bytes
        self._buffer = NO_DATA  # The bytes from `offset` on, as far as they have been read.
        self._typical = 0  # A generous guess at the size of a record.
        self._headers: dict[int, bytes] = {}  # That were read ahead, by their offsets.
        self._ended = False
        self._damage_report: str | None = None
        self._failure: str | None = None  # Why inflating ended early.
        self._inflated = self._inflate(self.compression) if self.compression else None
        self._spare = NO_DATA  # Inflated, but not yet in the buffer.

    def take(
        self,
        count: int,
        max_bytes: int = sys.maxsize,
        names: Sequence[str] | None = None,
        file: int = 0,
    ) -> Records | None:
        """Return 1 to `count` records, stopping once they reach `max_bytes`; None at the end.

        The records call this file `names[file]`.
        """
        self._fill_for(count, max_bytes)
        while not len(ends := self._scan(count)):
            if (size := self._next_size(self.source.read_size)) is None:
                return None
            self._require(size)
        if ends[-1] > max_bytes:
            ends = ends[: ends.searchsorted(max_bytes) + 1]
        size = int(ends[-1])
        records = self._records(self._buffer, ends, self.number, self.offset, names, file)
        self._typical = (size + size // 16) // len(ends) + 1
        self._advance(size, len(ends))
        return records

    def read_ahead(self, count: int, max_bytes: int) -> None:
        """Do the reading and inflating that such a `take` is likely to need."""
        if not self._typical:
            self._fill(HEADER)
            self._typical = (payload_length(self._buffer) or 0) + FRAMING
        self._fill_for(count, max_bytes)

    def read_headers_ahead(self, count: int, max_bytes: int) -> None:
        """Read the headers that such a `take_headers` is likely to need."""
        offset, stop = self.offset, min(self.offset + max_bytes, self.source.size)
        while count > 0 and offset < stop:
            if offset not in self._headers:
                self._headers[offset] = self.source.read(offset, HEADER)
            if (length := payload_length(self._headers[offset])) is None:
                return
            offset, count = offset + length + FRAMING, count - 1

    def _fill_for(self, count: int, max_bytes: int) -> None:
        # The record that reaches `max_bytes` is taken whole.
        self._fill(min(count * self._typical, max_bytes + self._typical, 1 << 26))

    def take_headers(
        self, count: int, max_bytes: int, names: Sequence[str], file: int
    ) -> Records | None:
        """Like `take` on a plain file, but reads only headers. The records have no `data`."""
        number, offset, ends = self.number, self.offset, [0]
        while len(ends) <= count and ends[-1] < max_bytes and (size := self._next_size(HEADER)):
            self._advance(size, 1)
            ends.append(self.offset - offset)
        if len(ends) == 1:
            return None
        return self._records(NO_DATA, np.array(ends[1:]), number, offset, names, file)

    def take_cached(
        self, count: int, max_bytes: int, names: Sequence[str], file: int
    ) -> Records | None:
        """Like `take_headers`, for large records in the page cache. None leaves it to `take`.

        The page cache then serves as the buffer, and whoever parses a record reads it. Anything
        else is better read from front to back.
        """
        if not self.seems_cached or not isinstance(self.source, LocalFile):
            return None
        most = min(count, _MAX_CACHED)
        ends = codec.active().scan_cached(self.source.table, self.offset, most, max_bytes)
        ends = self._within_limit(ends)
        self.seems_cached = len(ends) > 0 and ends[-1] >= _WORTH_A_CALL * len(ends)
        if not len(ends):
            return None
        records = self._records(NO_DATA, ends, self.number, self.offset, names, file)
        self._advance(int(ends[-1]), len(ends))
        return records

    def _records(
        self,
        data: Array,
        ends: Array,
        number: int,
        offset: int,
        names: Sequence[str] | None,
        file: int,
    ) -> Records:
        table = np.empty((len(ROWS), len(ends)), np.int64)
        table[START, 0], table[START, 1:] = 0, ends[:-1]
        table[SIZE] = ends - table[START]
        table[FILE], table[BUFFER] = file, 0
        table[NUMBER] = np.arange(number, number + len(ends))
        table[OFFSET] = table[START] + offset
        return Records(table, names or [self.source.name], [data])

    def skip(self, count: int = sys.maxsize) -> Array:
        """Pass 1 to `count` records, or none at the end, and return the offsets of their ends."""
        while not len(ends := self._scan(count)):
            # After a large record, the next is likely to be large too: read only its header.
            large = self.source.read_size // 4
            size = self._next_size(HEADER if self._typical >= large else self.source.read_size)
            if size is None:
                return ends
            self._typical = size
            if size >= large and not self.compression:
                ends = np.array([size], np.int64)
                break
            self._require(size)
        offsets = ends + self.offset
        self._advance(int(ends[-1]), len(ends))
        return offsets

    def recover(self, error: CorruptRecordError) -> None:
        """Move past the damage that `error` reports.

        Raises it again if it is no damage: the file is of another format, or has changed.
        """
        if error.args != (self._damage_report,):
            raise error
        self.number += 1
        if payload_length(self._buffer) is not None:  # The header is sound, so the file is cut.
            rest = len(self._buffer) if self.compression else self.source.size - self.offset
            self._advance(rest, 0)
        while len(self._buffer):
            self._fill(_SEARCH + 1)
            found = resync.next_record(self._buffer[:_SEARCH], len(self._buffer) <= _SEARCH)
            self._advance(_SEARCH - HEADER if found is None else found, 0)
            if found is not None:
                break
        if not len(self._buffer):
            self._failure = None

    def _scan(self, count: int) -> Array:
        return self._within_limit(codec.active().scan(self._buffer, count))

    def _within_limit(self, ends: Array) -> Array:
        if len(ends) and ends[-1] > self._limit:
            over = np.flatnonzero(np.diff(ends, prepend=0) - FRAMING > self._limit)
            return ends[: over[0]] if len(over) else ends
        return ends

    def _advance(self, size: int, count: int) -> None:
        self._buffer = self._buffer[size:]
        self.offset += size
        self.number += count

    def _next_size(self, read_ahead: int) -> int | None:
        """Return the size of the next record, or None at a clean end."""
        if not len(self._buffer) and self.offset in self._headers:
            self._buffer = np.frombuffer(bytearray(self._headers.pop(self.offset)), np.uint8)
        self._fill(HEADER, read_ahead)
        if not len(self._buffer) and not self._failure:
            return None
        length = payload_length(self._buffer)
        if length is None:
            if self.offset == 0:
                self._refuse_other_formats()
            if len(self._buffer) >= HEADER:
                raise self._damage("the header fails its checksum")
            raise self._damage(self._failure or "the file is cut short inside the header")
        if not self.compression and self.offset + length + FRAMING > self.source.size:
            raise self._cut(length + FRAMING, self.source.size - self.offset)
        if length > self._limit:
            raise too_large(self._place(), length, self._limit)
        return length + FRAMING

    def _require(self, size: int) -> None:
        self._fill(size)
        if len(self._buffer) < size:
            raise self._cut(size, len(self._buffer))

    def _fill(self, size: int, read_ahead: int | None = None) -> None:
        """Have `size` bytes in the buffer, or all that is left."""
        held = len(self._buffer)
        if held >= size or self._ended:
            return
        size = max(size, read_ahead or self.source.read_size)
        if self._inflated is None:
            size = min(size, self.source.size - self.offset)
            self._ended = self.offset + size == self.source.size
        # Records handed out still point into the old buffer, so it is never written again.
        buffer = memory.empty_bytes(size, reach=1)  # It counts against a stream's buffer_bytes.
        buffer[:held] = self._buffer
        if self._inflated is not None:
            buffer = buffer[: held + self._inflate_into(buffer[held:], self._inflated)]
        elif size > held:
            self.source.read_into(buffer[held:], self.offset + held)
        self._buffer = buffer

    def _inflate(self, kind: str) -> Iterator[Array]:
        # Holds no reference to `self`, so a scanner that is dropped frees its buffers at once.
        pieces, unwanted = compression.inflate(self.source, kind), self.offset

        def from_offset() -> Iterator[Array]:
            nonlocal unwanted
            for piece in pieces:
                yield np.frombuffer(piece, np.uint8)[unwanted:]
                unwanted = max(0, unwanted - len(piece))

        return from_offset()

    def _inflate_into(self, out: Array, pieces: Iterator[Array]) -> int:
        filled = 0
        try:
            while filled < len(out):
                piece = self._spare if len(self._spare) else next(pieces)
                size = min(len(piece), len(out) - filled)
                out[filled : filled + size], self._spare = piece[:size], piece[size:]
                filled += size
        except StopIteration:
            self._ended = True
        except compression.InflateError as error:
            self._ended, self._failure = True, str(error)
        return filled

    def _place(self) -> str:
        return place(self.source.name, self.number, self.offset)

    def _damage(self, problem: str) -> CorruptRecordError:
        self._damage_report = f"{self._place()}: {problem}. {WAY_OUT}"
        return CorruptRecordError(self._damage_report)

    def _cut(self, size: int, left: int) -> CorruptRecordError:
        return self._damage(
            f"{self._failure or 'the file is cut short'}: "
            f"the record takes {size:,} bytes, but only {left:,} remain"
        )

    def _refuse_other_formats(self) -> None:
        if seems := kinds.recognise(self._buffer[:512].tobytes(), self.source.location.basename):
            inside = f"inside its {self.compression} compression, " if self.compression else ""
            raise CorruptRecordError(
                f"{self._place()}: this is no TFRecord file; {inside}it seems to be {seems}."
            )
