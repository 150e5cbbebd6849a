"""`TFRecordWriter`, which encodes and writes samples by the same specs that read them."""

import math
from collections.abc import Iterator, Mapping
from operator import eq, itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from .. import codec
from ..codec.interface import Rule
from ..errors import FeatureError
from ..records.writer import ShardWriter
from ..storage.files import StrPath
from . import dtypes, lists, wire
from .blob import Blob
from .fields import Field, flatten, is_optional, unnest
from .fixed import Fixed
from .origin import Origin
from .sequences import VarLen
from .spec import Features, Spec, Stored

_MAX_MESSAGE_BYTES = 2**31 - 1


class EncodeError(Exception):
    """The part of a sample that is at fault, and the reason. The writer adds the place."""


class TFRecordWriter:
    """Writes records that this package and TensorFlow read.

    Files get their names when the writer closes. If the `with` block raises, none appears, and
    any that were there before stay as they were. Threads may share a writer; processes may not.

    Args:
        path: The file or, with `shard_size`, the start of the shards' names.
        features: The specs to encode by. Dimensions that a `Raw` names are written too. Without
            specs, integers and bools become an `int64_list`, floats a `float_list` of float32 and
            strings a `bytes_list`, all flattened. An `Origin` or a `Geometry` is not written, and
            `Boxes` is refused. With one spec, such as `Raw` or `Image`, in place of the dict,
            each record is that bare value.
        compression: None, "GZIP" or "ZLIB".
        shard_size: Records a shard. Shards are named `path-00000-of-0000N`.

    Attributes:
        paths: The files written, once the writer is closed.

    Examples:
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
                    raise EncodeError("the sample: no Example can hold 2 GiB. Split it up")
            elif isinstance(sample, bytes | bytearray | memoryview):
                payload = bytes(sample)
            else:
                raise TypeError(f"write() takes a dict or bytes, not {type(sample).__name__}.")
        except EncodeError as error:
            where = f"{self._name}, record {self._shards.count}"
            raise FeatureError(f"{where}: cannot write {str(error).rstrip('.')}.") from None
        self._shards.write(payload)

    def close(self) -> None:
        """Finish the files, and give them their names."""
        self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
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
        return spec._encode(value, {})[0]  # type: ignore[no-any-return]
    except (ValueError, OverflowError) as error:
        raise EncodeError(f"the value: {error}") from None


class Encoder:
    """Encodes samples by specs or, without them, by each value's type.

    The engine encodes a flat dict of independent features in one call. All else is done in Python.
    """

    def __init__(self, features: Features | None) -> None:
        self._in_engine = codec.active().try_encode
        fields = {field.name: field for field in flatten(features or {})}
        self._unstored = {name for name in fields if not fields[name].spec._is_stored}
        stored = {name: fields[name] for name in fields if name not in self._unstored}
        for name, field in stored.items():
            if field.spec._follows:
                raise TypeError(
                    f'Feature "{name}" is Boxes, which gives a sample\'s pixels and not what is '
                    'stored, so it cannot write. Write each of its keys with VarLen("float32").'
                )
        self._fields = stored
        self._has_specs = features is not None
        # Given one name, itemgetter would return no tuple.
        only = next(iter(stored), "")
        self._pick = itemgetter(*stored) if len(stored) > 1 else lambda sample: (sample[only],)
        self._keys = tuple(field.key for field in stored.values())
        self._specs = [field.spec for field in stored.values()]
        self._rules = np.array(list(map(_rule, self._specs)), np.int64).tobytes()
        # Whether each field is one feature of an Example, and has nothing to do with the others.
        are_plain = not any(spec._siblings or spec._is_list for spec in self._specs)
        self._is_simple = are_plain and len(set(self._keys)) == len(stored)

    def encode(self, sample: Mapping[str, Any]) -> bytes:
        payload = None
        try:
            if not self._has_specs:
                payload = self._in_engine(tuple(sample), tuple(sample.values()), b"", self._feature)
            elif self._is_simple and type(sample) is dict and len(sample) == len(self._keys):
                values = self._pick(sample)
                payload = self._in_engine(self._keys, values, self._rules, self._feature)
        except (KeyError, ValueError, OverflowError):
            pass  # The general way will say what is wrong, if anything is.
        return payload or self._encode_declined(sample)

    def _encode_declined(self, sample: Mapping[str, Any]) -> bytes:
        """Encode what the engine declined: again once it is flat, or else feature by feature."""
        leaves: dict[str, Any] = {}
        for path, value in unnest(sample):
            if leaves.setdefault(name := "/".join(path), value) is not value:
                raise EncodeError(f'feature "{name}": the sample has it both nested and flat')
        for name in self._unstored:
            leaves.pop(name, None)
        is_unchanged = type(sample) is dict and leaves.keys() == sample.keys()
        return self._encode_in_python(leaves) if is_unchanged else self.encode(leaves)

    def _feature(self, position: int, value: Any) -> bytes:
        """Encode one value for the engine. A ValueError makes it decline the sample."""
        # An iterator could not be read again, should another value turn out to be unusual.
        if value is None or isinstance(value, Mapping | Iterator):
            raise ValueError
        stored = self._specs[position]._encode(value, {}) if self._has_specs else _by_type(value)
        return wire.feature(stored)

    def _encode_in_python(self, sample: dict[str, Any]) -> bytes:
        name = ""
        try:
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
                if name in self._fields and self._fields[name].key == name:
                    self._fields[name].spec._encode(stored, {})  # Its own spec must read it too.
                elif name in sample and name not in self._fields:
                    _put(features, name, _by_type(sample[name]))
                _put(features, name, stored)
            for name in sample:
                if not self._has_specs:
                    features[name] = _by_type(sample[name])
                elif name not in self._fields and name not in needed:
                    raise ValueError(f"it is not among the features: {', '.join(self._fields)}")
            for name, field in self._fields.items():  # noqa: B007
                if field.key not in features and field.key not in steps and not is_optional(field):
                    raise ValueError("the sample lacks it, and its spec has no default")
            return wire.example(features, steps)
        except (ValueError, OverflowError) as error:
            raise EncodeError(f'feature "{name}": {error}') from None


def _rule(spec: Spec) -> Rule:
    """Return which values the engine may encode by itself. An empty rule allows none."""
    if not isinstance(spec, Fixed | VarLen) or isinstance(spec.dtype, Spec):
        return Rule()
    low, high = 0, 1
    if "int" in spec.dtype:
        low, high = np.iinfo(spec.dtype).min, min(np.iinfo(spec.dtype).max, 2**63 - 1)
    elif "float" in spec.dtype and spec.dtype != "float32":
        return Rule()
    size, is_fixed = math.prod(spec.shape), isinstance(spec, Fixed)
    return Rule(spec._kind, low, high, size, is_fixed, is_text=spec.dtype == "str")


def _by_type(value: Any) -> Stored | None:
    if value is None or (isinstance(value, list | tuple) and not value):
        return None  # Nothing says what kind it would be.
    if lists.is_text(value):
        return lists.write(value, "bytes")[0]
    array = dtypes.as_array(value)
    is_float = array.dtype.kind == "f" or array.dtype == dtypes.BFLOAT16
    return lists.write(array, "float32" if is_float else "int64")[0]


def _put(features: dict[str, Any], key: str, stored: Any) -> None:
    earlier = features.setdefault(key, stored)
    are_equal: Any = np.array_equal if isinstance(stored, np.ndarray) else eq
    if earlier is not stored and not are_equal(earlier, stored):
        raise ValueError(f'"{key}" would be both {earlier!s:.40} and {stored!s:.40}')


def _sibling_key(field: Field, dim: str, sample: dict[str, Any]) -> str:
    keys = field.siblings[dim]
    return next((key for key in keys if key in sample), keys[-1] if "/" in dim else keys[0])
