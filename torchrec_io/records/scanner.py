"""Reading one file from front to back, and finding the next record after a damaged header."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import numpy as np
from crc32c import crc32c
from numpy.lib.stride_tricks import sliding_window_view

from .. import codec
from ..codec import memory
from ..codec.framing import FOOTER, FRAMING, HEADER, mask, payload_length
from ..codec.interface import NO_DATA, Array
from ..errors import CorruptRecordError, TFRecordError, place
from ..storage import compression, kinds
from ..storage.files import LocalFile, Source
from .records import BUFFER, FILE, NUMBER, OFFSET, ROWS, SIZE, START, WAY_OUT, Records, too_large

_T = TypeVar("_T")

MAX_RECORD_BYTES = 2**31

_SEARCH = 1 << 24  # How far past a damaged header to look at once.
_WORTH_A_CALL = 1 << 14  # Smaller records are read more quickly many at a time.
_MAX_CACHED = 4096

_STEP = 1 << 18
_MAX_CANDIDATES = 4096


class Scanner:
    """Frames the records of a plain or compressed file, checking their headers.

    Payload checksums are left to the caller, who may never need the record. Where the framing is
    damaged, `take` and `skip` first return the records before the damage and then raise; `recover`
    moves on. A damaged stretch counts as one record. The records call this file `names[file]`.

    Attributes:
        number: The number of the next record.
        offset: Where it begins, after inflating.
        seems_cached: Whether `take_unread` should still try the page cache.
    """

    def __init__(
        self,
        source: Source,
        max_record_bytes: int = MAX_RECORD_BYTES,
        number: int = 0,
        offset: int = 0,
        names: Sequence[str] | None = None,
        file: int = 0,
    ) -> None:
        self.source, self._names, self._file = source, names or [source.name], file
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
        self._inflated = compression.inflate(source, offset) if self.compression else None
        self._spare = NO_DATA  # Inflated, but not yet in the buffer.

    def take(self, count: int, max_bytes: int = sys.maxsize) -> Records | None:
        """Return 1 to `count` records, stopping once they reach `max_bytes`; None at the end."""
        self._fill_for(count, max_bytes)
        while not len(ends := self._scan(count)):
            if (size := self._next_size(self.source.read_size)) is None:
                return None
            self._require(size)
        if ends[-1] > max_bytes:
            ends = ends[: ends.searchsorted(max_bytes) + 1]
        size, data = int(ends[-1]), self._buffer
        self._typical = (size + size // 16) // len(ends) + 1
        self._advance(size, len(ends))
        return self._just_passed(ends, data)

    def read_ahead(self, count: int, max_bytes: int) -> None:
        """Do the reading and inflating that such a `take` is likely to need."""
        if not self._typical:
            self._fill(HEADER)
            self._typical = (payload_length(self._buffer) or 0) + FRAMING
        self._fill_for(count, max_bytes)

    def read_headers_ahead(self, count: int, max_bytes: int) -> None:
        """Read the headers that such a `take_unread` is likely to need."""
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

    def take_unread(self, count: int, max_bytes: int, is_lazy: bool) -> Records | None:
        """Like `take` on a plain file, but reads only headers. None leaves the records to `take`.

        This suits large records in the page cache, which then serves as the buffer: whoever parses
        a record reads it. Anything else is better read from front to back, unless `is_lazy`.
        """
        if self.seems_cached and isinstance(self.source, LocalFile):
            most = min(count, _MAX_CACHED)
            cached = codec.active().scan_cached(self.source.table, self.offset, most, max_bytes)
            cached = self._within_limit(cached)
            self.seems_cached = len(cached) > 0 and cached[-1] >= _WORTH_A_CALL * len(cached)
            if len(cached):
                self._advance(int(cached[-1]), len(cached))
                return self._just_passed(cached, NO_DATA)
        if not is_lazy:
            return None
        ends = [0]
        while len(ends) <= count and ends[-1] < max_bytes and (size := self._next_size(HEADER)):
            self._advance(size, 1)
            ends.append(ends[-1] + size)
        return self._just_passed(np.array(ends[1:]), NO_DATA) if ends[-1] else None

    def _just_passed(self, ends: Array, data: Array) -> Records:
        """Return the last records that were passed, given where each ends in `data`."""
        table = np.empty((len(ROWS), len(ends)), np.int64)
        table[START, 0], table[START, 1:] = 0, ends[:-1]
        table[SIZE] = ends - table[START]
        table[FILE], table[BUFFER] = self._file, 0
        table[NUMBER] = np.arange(self.number - len(ends), self.number)
        table[OFFSET] = table[START] + (self.offset - ends[-1])
        return Records(table, self._names, [data])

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

    def walk(
        self, step: Callable[[int], _T | None], allow_damage: bool, stop: int = sys.maxsize
    ) -> Iterator[_T | CorruptRecordError]:
        """Yield the results of `step(most)`, a `take` or `skip`, until record `stop` or the end.

        With `allow_damage`, it recovers from each damaged stretch and yields the error instead.
        """
        while (number := self.number) < stop:
            try:
                found = step(stop - number)
            except CorruptRecordError as error:
                if not allow_damage:
                    raise
                self.recover(error)
                yield error
                continue
            if found is None or self.number == number:
                return
            yield found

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
            found = _next_record(self._buffer[:_SEARCH], len(self._buffer) <= _SEARCH)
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

    def _inflate_into(self, out: Array, pieces: Iterator[bytes]) -> int:
        filled = 0
        try:
            while filled < len(out):
                piece = self._spare if len(self._spare) else np.frombuffer(next(pieces), np.uint8)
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


def first_records(shards: list[Source], max_bytes: int, limit: int) -> Iterator[Records]:
    """Yield sound records singly, up to `max_bytes` in all. Errors are left to a real read."""
    for shard in shards:
        with suppress(TFRecordError, OSError):
            scanner = Scanner(shard, limit)
            while max_bytes > 0 and (records := scanner.take(1)):
                max_bytes -= records.nbytes
                yield records.sift()[0]


def _sound_headers(data: Array) -> Iterator[int]:
    """Yield each position after the first where a header with a sound CRC begins."""
    for first in range(1, len(data) - HEADER + 1, _STEP):
        windows = sliding_window_view(data[first : first + _STEP + HEADER - 1], HEADER)
        # No record has a terabyte, so the top three bytes of a length are zero. A hole in a file
        # is all zeros, but no header is.
        is_likely = ((windows[:, 5] | windows[:, 6] | windows[:, 7]) == 0) & windows.any(axis=1)
        starts = first + np.flatnonzero(is_likely)
        stored = np.ascontiguousarray(windows[is_likely, 8:]).view("<u4")[:, 0]
        crcs = codec.active().checksums(data, starts, starts + 8).astype(np.int64)
        yield from starts[mask(crcs) == stored].tolist()


def _next_record(data: Array, at_end: bool) -> int | None:
    """Return the offset at which to resume, in `data` that begins with a damaged header.

    A payload may itself hold TFRecords, whose headers must not be taken for the file's. So an
    offset that the damaged record's own payload CRC confirms wins over an earlier one. None means
    that `data` has no header, and is not `at_end` of the file.
    """
    first, crc, done = None, 0, HEADER

    def ends_record(at: int) -> bool:
        nonlocal crc, done
        if at < FRAMING:
            return False
        crc, done = crc32c(data[done : at - FOOTER].data, crc), at - FOOTER
        return bool(mask(crc) == int.from_bytes(data[done:at].data, "little"))

    for at in islice(_sound_headers(data), _MAX_CANDIDATES):
        if ends_record(at):
            return at
        first = first or at
    if at_end and (ends_record(len(data)) or first is None):
        return len(data)
    return first
