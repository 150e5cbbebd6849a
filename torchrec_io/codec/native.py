"""The native engine: allocates outputs for the C extension, and hands it whole batches."""

from typing import Any

import numpy as np

from . import _native, reference
from .interface import (
    FRAMING,
    Allocate,
    Array,
    Check,
    Column,
    FileTable,
    Kind,
    Parsed,
    Query,
    common_count,
)

NAME = "native"

_DTYPES: dict[Kind, np.dtype[Any]] = {
    Kind.FLOAT: np.dtype(np.float32),
    Kind.INT64: np.dtype(np.int64),
}


def scan(data: Array, limit: int) -> Array:
    ends = np.empty(min(limit, len(data) // FRAMING), np.int64)
    return ends[: _native.scan(data, ends)]


def check(data: Array, starts: Array, ends: Array, level: Check) -> int | None:
    bad = _native.check(data, starts, ends, level)
    return None if bad < 0 else bad


def read(
    table: FileTable, files: Array, offsets: Array, sizes: Array, level: Check, out: Array
) -> tuple[int, int]:
    return _native.read(table.paths, table.stamps, files, offsets, sizes, level, out)


def gather(data: Array, starts: Array, ends: Array, out: Array) -> None:
    _native.gather(data, np.ascontiguousarray(starts), np.ascontiguousarray(ends), out)


def parse(data: Array, starts: Array, ends: Array, query: Query, allocate: Allocate) -> Parsed:
    cells = np.empty((len(starts), len(query.keys), 4), np.uint32)
    totals = np.empty((len(query.keys), 4), np.int64)
    batch = (data, starts, ends, query.names, query.table, cells)
    others = _native.locate(*batch, totals, query.sequence)
    if others < 0:
        return reference.parse(data, starts, ends, query, allocate)

    columns: list[Column] = []
    outputs: list[Array] = []
    counts = cells[:, :, 2].T
    for k, (total, steps, fewest, most) in enumerate(totals.tolist()):
        _, kind, is_list = query.keys[k]
        if kind is Kind.BYTES:
            values = np.empty((total, 2), np.int64)
        else:
            values = allocate((total,), _DTYPES[kind])
        outputs.append(values)
        if is_list:
            outputs.append(np.empty(steps, np.int64))
            columns.append(Column(values, data, outputs[-1], None, cells[:, k, 3].astype(np.int64)))
        else:
            width = most if fewest == most and len(starts) else None
            columns.append(Column(values, data, counts[k], width))
    _native.fill(*batch, outputs)
    for column in columns:
        if column.steps is not None:
            column.width = common_count(column.counts)
    return Parsed(columns, others > 0)
