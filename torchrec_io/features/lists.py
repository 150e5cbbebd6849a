"""Converts between dtypes and the three kinds of list that a Feature message can hold."""

from typing import Any

import numpy as np

from .. import codec
from ..codec.interface import Array, Column, Kind, Misfit
from . import dtypes
from .spec import Stored
from .values import owner

STORED_DTYPES = {Kind.BYTES: "bytes", Kind.FLOAT: "float32", Kind.INT64: "int64"}


def kind_of(dtype: str) -> Kind:
    if dtype in ("bytes", "str"):
        return Kind.BYTES
    if dtype.startswith("complex"):
        raise TypeError(f"No list holds {dtype}. Use Raw or SerializedTensor.")
    return Kind.FLOAT if "float" in dtype else Kind.INT64


def read_numbers(column: Column, dtype: str) -> Array:
    values, bad = dtypes.convert(column.values, dtypes.DTYPES[dtype])
    if bad is not None:
        raise Misfit(
            owner(column.counts, bad),
            f"holds {column.values[bad]}, which does not fit {dtype}. "
            f"Read it as {column.values.dtype}.",
        )
    return values


def read_strings(column: Column, dtype: str, errors: str = "strict") -> list[Any]:
    engine = codec.active()
    try:
        return engine.strings(column.data, column.values, dtype == "str")
    except UnicodeDecodeError as error:
        strings = engine.strings(column.data, column.values, False)
        if errors != "strict":
            return [string.decode(errors=errors) for string in strings]
        problem = f"holds {error.object[:24]!r}, which is not UTF-8. Read it as bytes."
        raise Misfit(owner(column.counts, strings.index(error.object)), problem) from None


def is_text(value: Any) -> bool:
    """Whether a value is a string, or nested lists of strings."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUO"
    return isinstance(value, bytes | bytearray | memoryview | str)


def flat_strings(value: Any, errors: str = "strict") -> tuple[list[bytes], tuple[int, ...]]:
    """Flatten rectangular nested lists of strings. Return them as bytes, and the shape."""
    if isinstance(value, str):
        return [value.encode(errors=errors)], ()
    if isinstance(value, bytes | bytearray | memoryview):
        return [bytes(value)], ()
    if isinstance(value, np.ndarray):
        return flat_strings(value.tolist(), errors)
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected bytes or str, but found {type(value).__name__}")
    parts = [flat_strings(item, errors) for item in value]
    if len(shapes := {shape for _, shape in parts}) > 1:
        raise ValueError("its lists differ in length")
    return [s for strings, _ in parts for s in strings], (len(parts), *next(iter(shapes), ()))


def write(value: Any, dtype: str, errors: str = "strict") -> tuple[Stored, tuple[int, ...]]:
    """Flatten a value to what a Feature stores. Also return its original shape."""
    kind = kind_of(dtype)
    if kind is Kind.BYTES:
        strings, shape = flat_strings(value, errors)
        if dtype == "str":
            for string in strings:
                string.decode(errors=errors)  # Raises unless it can be read back.
        return strings, shape
    array = dtypes.for_writing(value, dtypes.DTYPES[dtype])
    stored = dtypes.exactly(array, np.dtype(np.float32 if kind is Kind.FLOAT else np.int64))
    if dtype == "float64" and not np.array_equal(stored, array, equal_nan=True):
        raise ValueError("a float_list holds float32, which would round it. Use Raw('float64')")
    return stored.reshape(-1), array.shape
