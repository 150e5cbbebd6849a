"""Element types, by name, and conversions between them that never change a value silently."""

from typing import Any

import numpy as np

from ..codec.interface import Array

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
"""NumPy has no bfloat16, so its bits are kept in a structured dtype, which refuses arithmetic."""

_NAMES = (
    "uint8 int8 uint16 int16 float16 uint32 int32 float32 uint64 int64 float64 complex64 "
    "complex128 bool"
)
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NAMES.split()}
DTYPES["bfloat16"] = BFLOAT16


def name_of(dtype: object) -> str:
    """Return the name of a torch dtype, a NumPy dtype or a name; "bytes" and "str" included."""
    if dtype is bytes or dtype is str:
        return dtype.__name__
    name = str(dtype).removeprefix("torch.")
    if name in DTYPES or name in ("bytes", "str"):
        return name
    try:
        found = np.dtype(dtype) if dtype is not None else None  # type: ignore[call-overload]
    except (TypeError, ValueError):
        found = None
    if found is not None and found == BFLOAT16:
        return "bfloat16"
    if found is None or found.name not in DTYPES:
        raise TypeError(f"{dtype!r} is not a dtype. Use one of {', '.join(DTYPES)}, bytes or str.")
    if not found.isnative:
        raise TypeError(f"{dtype!r} has a byte order. Give that as Raw(..., byteorder=).")
    return str(found.name)


def as_array(value: Any) -> Array:
    """Convert a tensor, an array or nested numbers, without importing torch."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj()
        if str(value.dtype) == "torch.bfloat16":
            return (value.float().numpy().view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)  # type: ignore[no-any-return]
        value = value.numpy()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("its mask would be lost. Give value.filled(...)")
    array = np.asarray(value)
    if array.dtype == np.float64 and isinstance(value, list | tuple | range):
        array = _with_exact_integers(value, array)
    if array.dtype.name == "bfloat16":  # ml_dtypes, as JAX and TensorFlow use.
        return array.view(BFLOAT16)
    if array.dtype.kind not in "biufc" and array.dtype != BFLOAT16:
        raise ValueError(f"expected numbers, but found {type(value).__name__} {value!r:.60}")
    return array


def _with_exact_integers(value: Any, array: Array) -> Array:
    """Undo or refuse NumPy's rounding of large integers, which become floats in a mixed list."""
    if not (np.abs(array) >= 2**53).any():
        return array
    items = [i.item() if hasattr(i, "item") else i for i in np.array(value, object).flat]
    if all(isinstance(item, int) for item in items):
        if min(items) < 0 and max(items) >= 2**63:
            raise ValueError("no one dtype holds these integers")
        return np.array(items, np.uint64 if max(items) >= 2**63 else np.int64).reshape(array.shape)
    if rounded := [item for item in items if isinstance(item, int) and float(item) != item]:
        raise ValueError(f"{rounded[0]} would be rounded, as it lies among floats")
    return array


def numbers(array: Array) -> Array:
    """Widen bfloat16 to float32, which NumPy can compute with. Other arrays are unchanged."""
    if array.dtype != BFLOAT16:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def convert(array: Array, dtype: np.dtype[Any]) -> tuple[Array, int | None]:
    """Return `array` as `dtype`, and the flat position of the first value that does not fit.

    Floats may be rounded to a narrower float, but not overflow it.
    """
    if array.dtype == dtype:
        return array, None
    source = numbers(array)
    real = source if dtype.kind == "c" else source.real
    with np.errstate(all="ignore"):
        result = _to_bfloat16(real) if dtype == BFLOAT16 else real.astype(dtype)
        if source.dtype.kind in "iu" and dtype.kind in "iub":
            info = np.iinfo(dtype) if dtype.kind != "b" else None
            low, high = (info.min, info.max) if info else (0, 1)
            if not source.size or (low <= int(source.min()) and int(source.max()) <= high):
                return result, None
            bad = (result.astype(source.dtype) != source) | ((result < 0) != (source < 0))
        elif dtype.kind in "iub":
            bad = result != source
        else:
            bad = np.isinf(numbers(result)) & np.isfinite(source)
            if source.dtype.kind == "c" and dtype.kind != "c":
                bad |= source.imag != 0
    return result, int(bad.argmax()) if bad.any() else None


def exactly(value: Any, dtype: np.dtype[Any]) -> Array:
    """Convert a user's value to an array of `dtype`, or raise ValueError if it does not fit."""
    array = as_array(value)
    result, bad = convert(array, dtype)
    if bad is not None:
        raise ValueError(f"{numbers(array).flat[bad]} does not fit {name_of(dtype)}")
    return result


def argument(name: str, value: Any, dtype: str) -> Array:
    """Like `exactly`, with an error that names the argument."""
    try:
        return exactly(value, DTYPES[dtype])
    except ValueError as error:
        raise ValueError(f"Bad {name}: {error}.") from None


def for_writing(value: Any, dtype: np.dtype[Any]) -> Array:
    """Like `exactly`, but only floats may be rounded: an integer may be an id."""
    array = as_array(value)
    result = exactly(array, dtype)
    if array.dtype.kind in "iu" and dtype.kind in "fVc":
        with np.errstate(invalid="ignore"):
            floats = numbers(result).real.astype(np.float64)
            bad = (floats.astype(array.dtype) != array) | (floats >= np.iinfo(array.dtype).max + 1)
        if bad.any():
            raise ValueError(
                f"{name_of(dtype)} would round the integer {array.flat[bad.argmax()]}. Give it an "
                "integer spec, or pass it as a float"
            )
    return result


def _to_bfloat16(array: Array) -> Array:
    floats = array.astype(np.float32).reshape(-1)
    bits = floats.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # To nearest, ties to even.
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded.astype(np.uint16).view(BFLOAT16).reshape(array.shape)
