"""The errors. Each takes one message, which is how a DataLoader rebuilds a worker's exception."""


class TFRecordError(Exception):
    """A file cannot be read as asked. The base of this package's errors.

    Example:
        >>> try:
        ...     tio.TFRecordDataset("train.tfrecord", max_record_bytes=10)[0]
        ... except tio.TFRecordError as error:
        ...     print("max_record_bytes" in str(error))
        True
    """


class CorruptRecordError(TFRecordError):
    """A file is damaged, cut short, changed while in use, or no TFRecord file at all.

    Example:
        >>> _ = pathlib.Path("page.tfrecord").write_text("<!DOCTYPE html><html></html>")
        >>> tio.TFRecordDataset("page.tfrecord")
        Traceback (most recent call last):
        torchrec_io.errors.CorruptRecordError: page.tfrecord, record 0 (byte 0): ... an HTML page...
    """


class FeatureError(TFRecordError):
    """A record is sound, but does not fit its feature specs.

    Example:
        >>> tio.TFRecordDataset("train.tfrecord", {"lable": tio.Fixed("int64")})[0]
        Traceback (most recent call last):
        torchrec_io.errors.FeatureError: ... no feature "lable". Did you mean "label"? ...
    """


def place(file: str, record: int, offset: int) -> str:
    """Name a record, as every error about one begins."""
    return f"{file}, record {record} (byte {offset:,})"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
