"""`TFRecordWriter`, which writes samples by the same specs that read them."""

from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from ..errors import FeatureError
from ..records.writer import ShardWriter
from ..storage.files import StrPath
from .blob import Blob
from .encoder import EncodeError, Encoder
from .origin import Origin
from .spec import Features

_MAX_MESSAGE_BYTES = 2**31 - 1


class TFRecordWriter:
    """Writes records that this package and TensorFlow read.

    Files get their names when the writer closes. If the `with` block raises, none appears, and
    any that were there before stay as they were. Threads may share a writer; processes may not.

    Args:
        path: The file or, with `shard_size`, the start of the shards' names.
        features: The specs to encode by. Dimensions that a `Raw` names are written too. Without
            specs, integers and bools become an `int64_list`, floats a `float_list` of float32 and
            strings a `bytes_list`, all flattened. An `Origin` is not written. With one `Raw`,
            `SerializedTensor` or `Image` in place of the dict, each record is that bare value.
        compression: None, "GZIP" or "ZLIB".
        shard_size: Records a shard. Shards are named `path-00000-of-0000N`.

    Attributes:
        paths: The files written, once the writer is closed.

    Example:
        >>> with tio.TFRecordWriter("squares", {"n": tio.Fixed("int64")}, shard_size=2) as writer:
        ...     for n in range(3):
        ...         writer.write({"n": n * n})
        >>> [path.name for path in writer.paths]
        ['squares-00000-of-00002', 'squares-00001-of-00002']
    """

    def __init__(
        self,
        path: StrPath,
        features: Features | Blob | type[bytes] | None = None,
        *,
        compression: str | None = None,
        shard_size: int | None = None,
    ) -> None:
        if isinstance(features, Origin):
            raise TypeError("An Origin is not stored, so there would be nothing to write.")
        self._bare = features if isinstance(features, Blob) else None
        self._encoder = Encoder(None if features is bytes else features)  # type: ignore[arg-type]
        self._shards = ShardWriter(path, compression, shard_size)
        self._name = path
        self.paths: list[Path] = self._shards.paths

    def write(self, sample: Any) -> None:
        """Add a record: a dict to encode, or a payload as it is; for a bare spec, its value.

        A sample that does not fit raises `FeatureError` and is left out; the writer stays usable.
        Any failure to write, such as a full disk, ends the writer: `close` then raises too.
        """
        try:
            if self._bare is not None:
                payload = _encode_bare(self._bare, sample)
            elif type(sample) is dict or isinstance(sample, Mapping):
                payload = self._encoder.encode(sample)
                if len(payload) > _MAX_MESSAGE_BYTES:
                    raise EncodeError(
                        "the sample", "no Example can hold 2 GiB. Split it into several"
                    )
            elif isinstance(sample, bytes | bytearray | memoryview):
                payload = bytes(sample)
            else:
                raise TypeError(f"write() takes a dict or bytes, not {type(sample).__name__}.")
        except EncodeError as error:
            what, reason = error.args
            raise FeatureError(
                f"{self._name}, record {self._shards.count}: cannot write {what}: "
                f"{str(reason).rstrip('.')}."
            ) from None
        self._shards.write(payload)

    def close(self) -> None:
        """Finish the files, and give them their names."""
        self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._shards.discard()

    def __reduce__(self) -> Any:
        return self._shards.__reduce__()


def _encode_bare(spec: Blob, value: Any) -> bytes:
    if isinstance(value, Mapping):
        raise TypeError(f"With features={spec!r}, write() takes the value itself, not a dict.")
    try:
        return spec._encode(value, {})[0]
    except (ValueError, OverflowError) as error:
        raise EncodeError("the value", error) from None
