"""The pass over a shard from which an index is built: over its headers, or its whole records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...codec.interface import Array
from ...errors import CorruptRecordError
from ...storage.files import Source
from ...storage.progress import Report
from ..records import Records
from ..scanner import Scanner
from .format import encode

_CHUNK_BYTES, _CHUNK_RECORDS = 1 << 22, 4096


def scan(shard: Source, limit: int, allow_damage: bool, report: Report) -> bytes:
    """Return a shard's index file, by scanning it for the offsets of its records."""
    scanner = Scanner(shard, limit)
    offsets, damaged = [np.zeros(1, np.int64)], 0
    for found in scanner.walk(scanner.skip, allow_damage):
        report(scanner.offset - int(offsets[-1][-1]))
        damaged += isinstance(found, CorruptRecordError)
        offsets.append(found if isinstance(found, np.ndarray) else np.array([scanner.offset]))
    return encode(shard, np.concatenate(offsets), damaged)


def measure_records(
    scanner: Scanner, allow_damage: bool, report: Report, measure: Callable[[Records], Any]
) -> tuple[Array, list[tuple[Array, Any]]]:
    """Check every record. Return all offsets, and each sound chunk's numbers and measure."""
    offsets, measured = [np.zeros(1, np.int64)], []
    for records in scanner.walk(lambda _: scanner.take(_CHUNK_RECORDS, _CHUNK_BYTES), allow_damage):
        report(scanner.offset - int(offsets[-1][-1]))
        if isinstance(records, CorruptRecordError):
            offsets.append(np.array([scanner.offset]))
            continue
        offsets.append(records.offsets + records.sizes)
        if not allow_damage:
            records.verify()
        if sound := (records.sift()[0] if allow_damage else records):
            measured.append((sound.numbers.copy(), measure(sound)))
    return np.concatenate(offsets), measured
