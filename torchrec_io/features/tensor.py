"""The `SerializedTensor` spec, for a TensorProto as `tf.io.serialize_tensor` writes it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..codec.interface import Array, Misfit, Undecodable, common_count
from ..codec.messages import TensorProto
from ..records.spans import gathered
from . import dtypes, lists, wire
from .blob import MAX_RANK, Blob, from_buffer
from .spec import Context, as_shape, derived, fits
from .values import Values, collect, nested

# TensorFlow's number for each dtype, and the field that holds its values outside tensor_content.
_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("bytes", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
_NUMBERS = {name: number for number, (name, _) in _TYPES.items()}
_CONTENT, _STRING_VAL = 4, 8  # The numbers of two of TensorProto's fields.
_NOT_A_TENSOR = "is no serialized tensor. For an array saved with tobytes(), use Raw."


@dataclass(frozen=True, eq=False, repr=False)
class SerializedTensor(Blob):
    """One bytes value that holds a TensorProto, as `tf.io.parse_tensor` reads it.

    Args:
        dtype: The dtype that it must have, or None for any. `bytes` and `str` read a string
            tensor as nested lists.
        shape: The shape that it must have, where None stands for any size or, alone, any shape.
        max_fill_bytes: A TensorProto can ask for its last value to be repeated, so a few bytes
            can stand for terabytes. A record's tensors of that sort may take this much.
        default: Serves for a missing or empty feature. A scalar is broadcast.
        pad: Pads a batch's tensors with this value, in every dimension, to the largest.
        stack: False makes a batch a list.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> features = {"mask": tio.SerializedTensor(torch.bool, shape=(None, 2))}
        >>> with tio.TFRecordWriter("masks.tfrecord", features) as writer:
        ...     writer.write({"mask": torch.tensor([[True, False]])})
        >>> tio.TFRecordDataset("masks.tfrecord", features)[0]
        {'mask': tensor([[ True, False]])}
    """

    dtype: Any = None
    shape: Any = None
    _: KW_ONLY
    max_fill_bytes: int = 1 << 26

    _is_encoded = True
    _form = derived(lambda self: self._fixed_form())
    _stacks = derived(lambda self: self.stack and self.dtype not in ("bytes", "str"))

    def __post_init__(self) -> None:
        if self.dtype is not None:
            self._set("dtype", dtypes.name_of(self.dtype))
        if self.shape is not None:
            rule = "a dimension is a size, or None for any"
            shape = as_shape(self.shape, lambda n: n is None or (type(n) is int and n >= -1), rule)
            self._set("shape", tuple(None if dim == -1 else dim for dim in shape))
        super().__post_init__()

    @derived
    def _prefix(self) -> bytes:
        return _dense_header(self.dtype, self.shape) if self._form else b""

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        starts, ends = spans.T.copy()
        # Nearly always, all tensors have the same header, and their numbers can be copied at once.
        form = _dense_form(data[starts[0] : ends[0]]) if common_count(ends - starts) else None
        if form and self._accepts(*form):
            (dtype, shape), header = form, _dense_header(*form)
            headers = gathered(data, starts, starts + len(header), np.empty)
            if headers.tobytes() == header * len(spans):
                numbers = gathered(data, starts + len(header), ends, context.allocate)
                return from_buffer(numbers, dtype, (len(spans), *shape))
        return collect(self._each(data, spans, context.owners), len(spans), context.allocate)

    def _each(self, data: Array, spans: Array, owners: Array) -> Iterator[Any]:
        sharers = int(np.bincount(owners).max())
        for row, (start, end) in enumerate(spans.tolist()):
            try:
                yield self._decode_one(data[start:end], sharers)
            except ValueError as error:
                raise Misfit.of(row, error) from None

    def _accepts(self, dtype: str, shape: tuple[int, ...]) -> bool:
        has_dtype = self.dtype in (None, dtype) or (self.dtype, dtype) == ("str", "bytes")
        return has_dtype and fits(shape, self.shape)

    def _decode_one(self, blob: Array, sharers: int = 1) -> Any:
        """Decode any TensorProto. `sharers` tensors of one record share `max_fill_bytes`."""
        proto, dtype, shape = parse(blob)
        if not self._accepts(dtype, shape):
            raise ValueError(
                f"holds {dtype} of shape {shape}, which is not {self!r}. Correct that."
            )
        count, content = math.prod(shape), proto.tensor_content
        if content and dtype != "bytes":
            if len(content) != (size := _nbytes(dtype, shape)):
                raise Undecodable(
                    f"holds a damaged tensor: {len(content):,} bytes, where {dtype} of shape "
                    f"{shape} needs {size:,}."
                )
            return from_buffer(content, dtype, shape)

        values: Any = getattr(proto, _TYPES[proto.dtype][1])
        values = list(values) if dtype == "bytes" else _numbers(values, dtype)
        if len(values) > count or content:
            raise Undecodable(f"holds a damaged tensor, whose values do not fit the shape {shape}.")
        # Even with no values, a string tensor's nested lists take memory.
        size = 64 * math.prod(filter(None, shape)) if dtype == "bytes" else count * values.itemsize
        if (len(values) < count or not count) and size * sharers > self.max_fill_bytes:
            raise ValueError(
                f"asks for {len(values)} values to be repeated to shape {shape}, {size:,} bytes, "
                f"over the limit of {self.max_fill_bytes // sharers:,}. "
                "Raise max_fill_bytes= to read it."
            )
        if dtype == "bytes":
            last = values[-1] if values else b""
            return self._strings(values + [last] * (count - len(values)), shape)
        out = np.zeros(count, values.dtype)
        if len(values):
            out[: len(values)], out[len(values) :] = values, values[-1]
        return out.reshape(shape)

    def _strings(self, strings: list[Any], shape: tuple[int, ...]) -> Any:
        if self.dtype == "str":
            try:
                strings = [string.decode() for string in strings]
            except UnicodeDecodeError:
                raise ValueError("holds a string that is not UTF-8. Read it as bytes.") from None
        return nested(strings, shape)[0] if strings else np.empty(shape).tolist()

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        if self.dtype in ("bytes", "str") or (self.dtype is None and lists.is_text(value)):
            strings, shape = lists.write(value, self.dtype or "bytes")
            dtype, body = "bytes", b"".join(wire.field(_STRING_VAL, string) for string in strings)
        else:
            array = dtypes.as_array(value)
            dtype = self.dtype or dtypes.name_of(array.dtype.newbyteorder("="))
            array, shape = dtypes.for_writing(array, dtypes.DTYPES[dtype]), array.shape
            body = wire.field(_CONTENT, array.tobytes()) if array.size else b""
        self._check_shape(shape)
        return [_header(dtype, shape) + body]


def _nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * dtypes.DTYPES[dtype].itemsize


@functools.lru_cache(maxsize=256)
def _dense_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return all that TensorFlow writes before the numbers in a tensor's `tensor_content`."""
    return _header(dtype, shape) + wire.heading(_CONTENT, _nbytes(dtype, shape))


def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    dims = b"".join(wire.field(2, b"\x08" + wire.varint(n) if n else b"") for n in shape)
    return bytes([8, _NUMBERS[dtype]]) + wire.field(2, dims)


def parse(blob: Array | bytes) -> tuple[Any, str, tuple[int, ...]]:
    """Return a TensorProto with its dtype and shape, or raise ValueError."""
    try:
        proto = TensorProto.FromString(bytes(blob))
    except DecodeError:
        raise Undecodable(_NOT_A_TENSOR) from None
    if not proto.dtype:
        raise Undecodable(_NOT_A_TENSOR)
    if proto.dtype not in _TYPES:
        raise ValueError(f"holds TensorFlow's dtype number {proto.dtype}. Read it as Fixed(bytes).")
    shape = tuple(dim.size for dim in proto.tensor_shape.dim[: MAX_RANK + 1])
    if len(shape) > MAX_RANK:
        raise Undecodable(f"holds a tensor of over {MAX_RANK} dimensions, which is the limit.")
    is_unknown = proto.tensor_shape.unknown_rank or min(shape, default=0) < 0
    if is_unknown or math.prod(filter(None, shape)) >= 2**48:
        raise Undecodable(f"holds a damaged tensor, with the shape {shape}.")
    return proto, _TYPES[proto.dtype][0], shape


def _numbers(field: Any, dtype: str) -> Array:
    if dtype.startswith("complex"):
        parts = np.array(field, np.float32 if dtype == "complex64" else np.float64)
        if len(parts) % 2:
            raise Undecodable("holds a damaged tensor, with half a complex number.")
        return parts.view(dtype)
    if dtype in ("float16", "bfloat16"):  # Stored as bit patterns.
        return np.array(field, np.int32).astype(np.uint16).view(dtypes.DTYPES[dtype])
    if dtypes.DTYPES[dtype].itemsize >= 4:
        return np.array(field, dtype)
    values, bad = dtypes.convert(np.array(field, np.int32), dtypes.DTYPES[dtype])
    if bad is not None:
        raise Undecodable(f"holds a damaged tensor: {field[bad]} does not fit {dtype}.")
    return values


def _dense_form(blob: Array) -> tuple[str, tuple[int, ...]] | None:
    """Return a tensor's dtype and shape, if its size is that of a `_dense_header` and numbers."""
    # The fourth byte is the length of the shape, after the dtype's tag and number and its own tag.
    head = blob[:132].tobytes()
    try:
        _, dtype, shape = _parse_cached(head[: 4 + head[3]])
    except (ValueError, IndexError):
        return None
    size = 0 if dtype == "bytes" else _nbytes(dtype, shape)
    return (dtype, shape) if size and len(blob) == len(_dense_header(dtype, shape)) + size else None


_parse_cached = functools.lru_cache(maxsize=256)(parse)
