"""DALI's text index, which has a line "offset size" for each record."""

import io
import json

import numpy as np

from ...codec.framing import FRAMING
from ...codec.interface import Array
from ...errors import CorruptRecordError
from ...storage.files import Source

TEXT_SUFFIX = "idx"


def to_text(offsets: Array) -> bytes:
    lines = map("{} {}\n".format, offsets[:-1].tolist(), np.diff(offsets).tolist())
    return "".join(lines).encode()


def from_text(file: Source) -> Array:
    """Return the offsets in a DALI or tfrecord2idx index, which must list records end to end."""
    offsets = [0]
    for number, line in enumerate(decode_text(file.read()).splitlines(), 1):
        if not (fields := line.split()):
            continue
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 19 for field in fields):
            problem = f'expected "offset size", but found {line[:40]!r}'
        elif int(fields[0]) != offsets[-1]:
            problem = f"the record starts at byte {int(fields[0]):,}, not at {offsets[-1]:,}"
        elif int(fields[1]) < FRAMING:
            problem = f"a size of {fields[1]} is less than a record's {FRAMING} framing bytes"
        else:
            offsets.append(offsets[-1] + int(fields[1]))
            continue
        raise CorruptRecordError(
            f"{file.name}, line {number}: {problem}. Leave out index= to have an index built."
        )
    return np.array(offsets, np.int64)


def decode_text(content: bytes) -> str:
    """Decode a text file as editors and shells save it: with a BOM or not, even as UTF-16."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()
