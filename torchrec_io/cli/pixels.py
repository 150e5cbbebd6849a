"""Extracting an image from a feature without a spec: encoded, a serialized tensor, or raw."""

import math
import re
from argparse import Namespace
from contextlib import suppress

import numpy as np

from ..codec.interface import Array, Kind
from ..features import dtypes, explain
from ..features.contents import image_header
from ..features.image import Image
from ..features.tensor import SerializedTensor
from . import guess
from .record import BARE, Record


def extract(record: Record, name: str, args: Namespace, is_encoded: bool) -> Array | None:
    """Return the feature `name` as pixels `[H, W, C]`, or None if it is missing or empty."""
    if BARE in record.features and name != BARE:
        raise ValueError("the record is no Example, so it has no features to show.")
    kind, values = record.get(name)
    if not values or values[0] == b"":
        return None
    if kind is not Kind.BYTES:
        side = math.isqrt(len(values))
        shape = _shape(record, name, args) or ([side, side] if side >= 8 else [])
        return _as_picture(np.array(list(values)), shape, name)
    # Some writers store each byte as a value of its own.
    blob = np.frombuffer(b"".join(values) if len(values[0]) == 1 else values[0], np.uint8)
    if is_encoded:
        return _decoded(values[0], name)
    if not args.dtype and not args.shape:
        with suppress(ValueError):
            if isinstance(array := SerializedTensor()._decode_one(blob), np.ndarray):
                return _as_picture(array, list(array.shape), name)
    shape = _shape(record, name, args)
    dtype, guessed = guess.raw_layout(len(blob), shape) or ("uint8", shape)
    if args.dtype:
        dtype, guessed = dtypes.name_of(args.dtype), [*shape, -1] if len(shape) == 2 else shape
    if len(blob) % dtypes.DTYPES[dtype].itemsize:
        raise ValueError(f"{name!r} has {len(blob):,} bytes, which are no {dtype} values.")
    return _as_picture(blob.view(dtypes.DTYPES[dtype]), list(guessed), name)


def _decoded(value: bytes, name: str) -> Array:
    header = image_header(value)
    # Depth maps would be black in 8 bits.
    spec = Image("I;16" if header and header.mode.startswith("I;16") else "RGB")
    try:
        return spec._decode_one(np.frombuffer(value, np.uint8)).transpose(1, 2, 0)
    except ValueError as error:
        subject = None if name == BARE else (name, False)
        raise ValueError(explain.about(subject, str(error))) from None


def _shape(record: Record, name: str, args: Namespace) -> list[int]:
    integers = record.integers
    if not args.shape:
        return guess.shape(name, integers)[0]
    parts = re.split("x" if re.fullmatch(r"[\dx]+", args.shape) else ",", args.shape)
    try:
        return [dim for part in parts for dim in integers.get(part.strip()) or [int(part)]]
    except ValueError:
        raise ValueError(f"--shape takes sizes, or the names {list(integers)}.") from None


def _as_picture(array: Array, shape: list[int], name: str) -> Array:
    try:
        if len(shape) not in (2, 3) or not array.size:
            raise ValueError
        pixels = np.atleast_3d(dtypes.numbers(array).real.reshape(shape))
    except ValueError:
        raise ValueError(
            f"{name!r} is no image that can be decoded, and its {array.size:,} values do not make "
            f"a picture of shape {tuple(shape)}. Describe raw pixels with --shape and --dtype."
        ) from None
    is_planar = pixels.shape[0] in (1, 3) and pixels.shape[2] > 4
    return pixels.transpose(1, 2, 0) if is_planar else pixels
