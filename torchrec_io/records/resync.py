"""Finding the next record after a damaged header."""

import functools
from collections.abc import Iterator
from itertools import islice

import numpy as np
from crc32c import crc32c
from numpy.lib.stride_tricks import sliding_window_view

from ..codec.interface import FOOTER, FRAMING, HEADER, Array
from ..codec.reference import mask

_STEP = 1 << 18
_MAX_CANDIDATES = 4096


@functools.cache
def _length_crcs() -> Array:
    """Return a table whose `[i, b]` is what byte `i`, with value `b`, adds to a length's CRC."""
    zero = crc32c(bytes(8))
    return np.array(
        [[crc32c((b << 8 * i).to_bytes(8, "little")) ^ zero for b in range(256)] for i in range(5)],
        np.uint32,
    )


def _headers(data: Array) -> Iterator[int]:
    """Yield each position after the first where a header with a sound CRC begins."""
    for first in range(1, len(data) - HEADER + 1, _STEP):
        windows = sliding_window_view(data[first : first + _STEP + HEADER - 1], HEADER)
        # No record has a terabyte, so the top three bytes of a length are zero.
        positions = np.flatnonzero((windows[:, 5] | windows[:, 6] | windows[:, 7]) == 0)
        headers = windows[positions]
        crcs = np.full(len(headers), crc32c(bytes(8)), np.uint32)
        for i, contributions in enumerate(_length_crcs()):
            crcs ^= contributions[headers[:, i]]
        masked = (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)
        stored = np.ascontiguousarray(headers[:, 8:]).view("<u4")[:, 0]
        yield from (first + positions[masked == stored]).tolist()


def next_record(data: Array, at_end: bool) -> int | None:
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
        return mask(crc) == int.from_bytes(data[done:at].data, "little")

    for at in islice(_headers(data), _MAX_CANDIDATES):
        if ends_record(at):
            return at
        first = first or at
    if at_end and (ends_record(len(data)) or first is None):
        return len(data)
    return first
