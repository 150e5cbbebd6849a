"""The package's exceptions, and what else tells the user of a problem.

Each exception takes one message, which is how a DataLoader rebuilds a worker's exception.
"""

import operator
import re
import warnings
from typing import Any

# Matches what `place` returns, or a writer's message, which has no byte offset.
_PLACE = re.compile(r"(.+?), record (\d+)(?: \(byte [\d,]+\): |: cannot write )")


class TFRecordError(Exception):
    """A file cannot be read as asked. The base of this package's errors.

    Attributes:
        file: The file of the record that the error is about, as `dataset.files` names it.
        record: That record's number in its file. Both are None if it is about no one record.

    Examples:
        >>> try:
        ...     tio.TFRecordDataset("train.tfrecord", max_record_bytes=10)[0]
        ... except tio.TFRecordError as error:
        ...     print(error.file, error.record, "max_record_bytes" in str(error))
        train.tfrecord 0 True
    """

    file: str | None = None
    record: int | None = None

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Only the message survives the trip from a worker, so `file` and `record` are parsed from
        # it. That message is a whole traceback, which ends with this class's name and the original.
        heading = f"\n{type(self).__module__}.{type(self).__qualname__}: "
        original = str(args[0]).rpartition(heading)[2] if args else ""
        if found := _PLACE.match(original):
            self.file, self.record = found[1], int(found[2])


class CorruptRecordError(TFRecordError):
    """A file is damaged, cut short, changed while in use, or no TFRecord file at all.

    Examples:
        >>> _ = pathlib.Path("page.tfrecord").write_text("<!DOCTYPE html><html></html>")
        >>> tio.TFRecordDataset("page.tfrecord")
        Traceback (most recent call last):
        torchrec_io.errors.CorruptRecordError: page.tfrecord, record 0 (byte 0): ... an HTML page...
    """


class FeatureError(TFRecordError):
    """A record is sound, but does not fit its feature specs.

    Examples:
        >>> tio.TFRecordDataset("train.tfrecord", {"lable": tio.Fixed("int64")})[0]
        Traceback (most recent call last):
        torchrec_io.errors.FeatureError: ... no feature "lable". Did you mean "label"? ...
    """


class UndecodableError(FeatureError):
    """A value is where its spec expects it, but cannot be decoded, such as half a JPEG.

    This is the one `FeatureError` that `on_error` passes over. `row` is the record's position among
    those that were being decoded.
    """

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def place(file: str, record: int, offset: int) -> str:
    """Return the prefix of every error message about a record. Follow it with ": "."""
    return f"{file}, record {record} (byte {offset:,})"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Warn from the caller's line. The user's own line is seldom on the stack of a job."""
    warnings.warn(message, stacklevel=2)


def positive(name: str, count: Any, required: bool = False) -> Any:
    """Return an option as an int. Raises unless it is a positive integer, or an allowed None."""
    if (required or count is not None) and (not hasattr(count, "__index__") or count < 1):
        raise ValueError(f"{name} must be a positive integer, not {count!r}.")
    return None if count is None else operator.index(count)
