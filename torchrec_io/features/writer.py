"""Writing samples by the specs that read them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from ..errors import FeatureError
from ..records.writer import ShardWriter
from ..storage.files import StrPath
from . import dtypes, lists, wire
from .blob import Blob
from .fields import Field, flatten
from .origin import Origin
from .sequences import FeatureList, VarLen
from .spec import Features, Stored


class TFRecordWriter:
    """Writes records that this package and TensorFlow read.

    Files get their names when the writer closes. If the `with` block raises, none appears, and
    any that were there before stay as they were.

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
        self._fields: dict[str, Field] | None = None
        self._origins: set[str] = set()
        if features is not None and features is not bytes:
            fields = {"/".join(field.path): field for field in flatten(features)}  # type: ignore[arg-type]
            self._origins = {name for name in fields if isinstance(fields[name].spec, Origin)}
            self._fields = {name: fields[name] for name in fields if name not in self._origins}
        self._shards = ShardWriter(path, compression, shard_size)
        self._name, self._count = path, 0
        self.paths: list[Path] = []

    def write(self, sample: Any) -> None:
        """Add a record: a dict to encode, or a payload as it is; for a bare spec, its value.

        A sample that does not fit raises `FeatureError` and is left out; the writer stays usable.
        """
        if self._bare is not None:
            payload = self._encode_bare(self._bare, sample)
        elif isinstance(sample, Mapping):
            leaves = {name: value for name, value in _leaves(sample) if name not in self._origins}
            payload = self._encode(leaves)
        elif isinstance(sample, bytes | bytearray | memoryview):
            payload = bytes(sample)
        else:
            raise TypeError(f"write() takes a dict or bytes, not {type(sample).__name__}.")
        self._shards.write(payload)
        self._count += 1

    def close(self) -> None:
        """Finish the files, and give them their names."""
        self.paths += self._shards.close()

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

    def _encode_bare(self, spec: Blob, value: Any) -> bytes:
        if isinstance(value, Mapping):
            raise TypeError(f"With features={spec!r}, write() takes the value itself, not a dict.")
        try:
            return spec._encode_blob(value, {})
        except (ValueError, OverflowError) as error:
            raise self._refusal("the value", error) from None

    def _encode(self, sample: dict[str, Any]) -> bytes:
        name = ""
        try:
            if self._fields is None:
                plain = {}
                for name, value in sample.items():
                    plain[name] = _by_type(value)
                return wire.example(plain, {})
            features: dict[str, Any] = {}
            steps: dict[str, Any] = {}
            needed: dict[str, Stored] = {}
            for name, field in self._fields.items():
                if (value := sample.get(name)) is not None:
                    dims: dict[str, list[int]] = {}
                    stored = field.spec._encode(value, dims)
                    _put(steps if field.spec._is_list else features, field.key, stored)
                    for dim, sizes in dims.items():
                        _put(needed, _sibling_key(field, dim, sample), np.array(sizes, np.int64))
            for name, stored in needed.items():
                if name in sample and name not in self._fields:
                    _put(features, name, _by_type(sample[name]))
                _put(features, name, stored)
            for name in sample:
                if name not in self._fields and name not in needed:
                    raise ValueError(f"it is not among the features: {', '.join(self._fields)}")
            for name, field in self._fields.items():  # noqa: B007
                if field.key not in features and field.key not in steps and _is_required(field):
                    raise ValueError("the sample lacks it, and its spec has no default")
            return wire.example(features, steps)
        except (ValueError, OverflowError) as error:
            raise self._refusal(f'feature "{name}"', error) from None

    def _refusal(self, what: str, reason: Exception) -> FeatureError:
        return FeatureError(
            f"{self._name}, record {self._count}: cannot write {what}: {str(reason).rstrip('.')}."
        )


def _leaves(sample: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sample.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _by_type(value: Any) -> Stored | None:
    if value is None or (isinstance(value, list | tuple) and not value):
        return None  # Nothing says what kind it would be.
    if lists.is_text(value):
        return lists.write(value, "bytes")[0]
    array = dtypes.as_array(value)
    return lists.write(array, "float32" if dtypes.is_float(array.dtype) else "int64")[0]


def _put(features: dict[str, Any], key: str, stored: Any) -> None:
    earlier = features.setdefault(key, stored)
    if earlier is not stored and not (
        np.array_equal(earlier, stored) if isinstance(stored, np.ndarray) else earlier == stored
    ):
        raise ValueError(f'"{key}" would be both {earlier!s:.40} and {stored!s:.40}')


def _sibling_key(field: Field, dim: str, sample: dict[str, Any]) -> str:
    keys = field.siblings[dim]
    return next((key for key in keys if key in sample), keys[-1] if "/" in dim else keys[0])


def _is_required(field: Field) -> bool:
    spec = field.spec
    return not isinstance(spec, VarLen | FeatureList) and getattr(spec, "default", None) is None
