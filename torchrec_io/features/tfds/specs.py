"""Specs for the layouts that only TFDS writes. They read, but do not write."""

import math
import zlib
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...codec.interface import Allocate, Array, Column, Misfit, Undecodable
from .. import dtypes
from ..audio import Audio
from ..blob import Blob, from_buffer
from ..image import Image
from ..sequences import Container, VarLen
from ..spec import Context, Spec, derived
from ..values import Flat, Values, collect, offsets_of, rows_of

MAX_INFLATED_BYTES = 1 << 30


@dataclass(frozen=True, eq=False, repr=False)
class FloatImage(Image):
    """A float32 image `[1, H, W]`, whose four bytes a pixel are stored as an RGBA PNG."""

    mode: str = "RGBA"

    _style = Image("RGBA", channels_last=True)._style

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        def as_floats(pixels: Any) -> Any:
            return np.moveaxis(np.moveaxis(pixels, -3, -1).view(np.float32), -1, -3)

        found = super()._decode_blobs(data, spans, context)
        return list(map(as_floats, found)) if isinstance(found, list) else as_floats(found)

    def _no_items(self) -> Array:
        return np.empty((0, 1, 0, 0), np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class DeepImage(Image):
    """A uint16 image with as many channels as are stored."""

    mode: str | None = None

    _dtype = "uint16"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredAudio(Audio):
    """A sound that TFDS decoded when it wrote it. `stored` reads the samples: 16-bit, or floats."""

    stored: Spec
    stored_rate: int | None

    _kind = derived(lambda self: self.stored._kind)

    def _decode(self, column: Column, context: Context) -> Values:
        samples = rows_of(self.stored._decode(column, context._replace(allocate=np.empty)))
        return list(self._each(samples, context))

    def _decode_value(self, encoded: Any) -> Array:
        if isinstance(encoded, memoryview):  # A default.
            return super()._decode_value(encoded)
        if not len(encoded) and self.default is not None:
            return np.array(self._default())
        sound, scale = dtypes.numbers(encoded[:, None] if encoded.ndim == 1 else encoded), 1
        if sound.dtype.kind != "f":
            scale = 1 << 15
            if sound.size and not (-scale <= int(sound.min()) and int(sound.max()) < scale):
                raise Undecodable("holds samples of over 16 bits. Read it without features=.")
        rate = self.stored_rate or 1
        length = self._length(len(sound), rate, sound.shape[1])
        return self._crop(lambda a, b: sound[a:b].astype("f4") / scale, len(sound), rate, length)

    def _for_lengths(self) -> Audio:
        return replace(self, max_length=None, crop="start")

    _encode = Spec._encode


class StepImages(VarLen):
    """A TFDS Dataset's images of unstated shape: stacked, or lists if they turn out to differ."""

    def _join(self, items: list[Any]) -> Any:
        return super()._join(items) if len({item.shape for item in items}) == 1 else items

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        if isinstance(values, list) and len({i.shape for steps in values for i in steps}) > 1:
            return [list(steps) for steps in values]
        return super()._batch(values, allocate)


@dataclass(frozen=True, eq=False, repr=False)
class EncodedTensor(Blob):
    """A tensor's bytes, perhaps compressed. `shape_key` holds each one's shape, end to end."""

    dtype: str
    shape: tuple[int | None, ...]
    _: KW_ONLY
    compressed: bool = False
    shape_key: str | None = None
    max_inflated_bytes: int = MAX_INFLATED_BYTES

    _is_encoded = True
    _siblings = derived(lambda self: (self.shape_key,) if self.shape_key else ())

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        owners = context.owners
        places = np.arange(len(spans)) - owners.searchsorted(owners)  # Within each record.
        shapes = None
        if self.shape_key:
            column = context.sibling(self.shape_key)
            shapes = Flat(column.values, offsets_of(column.counts))

        def arrays() -> Any:
            rank, budget = len(self.shape), 0
            for row, (start, end) in enumerate(spans.tolist()):
                shape = [-1 if dim is None else dim for dim in self.shape]
                if shapes is not None:
                    shape = shapes[owners[row]][places[row] * rank :][:rank].tolist()
                budget = self.max_inflated_bytes if places[row] == 0 else budget
                try:
                    stored = data[start:end]
                    content = _inflate(stored, budget) if self.compressed else stored
                    budget -= len(content)
                    if shapes is not None:
                        self._check_shape(tuple(shape))
                    yield from_buffer(content, self.dtype, shape)
                except OverflowError:
                    raise Misfit(
                        row,
                        f"inflates to over {self.max_inflated_bytes:,} bytes in one record. "
                        "Raise max_inflated_bytes= in from_tfds to read it.",
                    ) from None
                except (ValueError, zlib.error) as error:
                    problem = f"is not the tensor that features.json says: {error}."
                    raise Misfit(row, problem, undecodable=isinstance(error, zlib.error)) from None

        return collect(arrays(), len(spans), context.allocate)


def _inflate(blob: Array, limit: int) -> bytearray:
    inflater, out = zlib.decompressobj(), bytearray()
    for at in range(0, len(blob), 1 << 14):  # Each step then yields 17 MB at most.
        out += inflater.decompress(blob[at : at + (1 << 14)].data)
        if len(out) > limit:
            raise OverflowError
    if not inflater.eof:
        raise zlib.error("its zlib data is cut short")
    return out


@dataclass(frozen=True, eq=False, repr=False)
class Viewed(Container):
    """Reinterprets what `spec` reads as `dtype`, and reshapes it to any `shape`, with one None."""

    spec: Spec
    dtype: str
    shape: tuple[int | None, ...] | None = None

    _stacks = derived(lambda self: self.shape is None)
    _is_dense = derived(lambda self: self._stacks and self.spec._is_dense)
    _is_sequence = derived(lambda self: self.shape is None and self.spec._is_sequence)
    _step = derived(lambda self: self.spec._step and Viewed(self.spec._step, self.dtype))
    _step_width = derived(lambda self: self.spec._step_width)

    def _decode(self, column: Column, context: Context) -> Values:
        values, dtype = self.spec._decode(column, context), dtypes.DTYPES[self.dtype]
        if isinstance(values, np.ndarray):
            return values.view(dtype)
        assert isinstance(values, Flat)
        values = Flat(values.values.view(dtype), values.offsets)
        if self.shape is None:
            return values
        size = math.prod(filter(None, self.shape))
        return [
            row.reshape([row.size // size if dim is None else dim for dim in self.shape])
            for row in rows_of(values)
        ]

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        return self.spec._batch(values, allocate) if self._stacks else rows_of(values)


@dataclass(frozen=True, eq=False, repr=False)
class Nested(Container):
    """Sequences of sequences, as lists. `spec` reads the items, and `lengths` cut them up."""

    spec: Spec
    lengths: tuple[str, ...]

    _is_sequence = True
    _stacks = False
    _siblings = derived(lambda self: self.spec._siblings + self.lengths)
    # An item's place or shape is found in a sibling, by its position among all of the record's.
    _step = derived(lambda self: None if self._siblings else self.spec._step)
    _step_width = derived(lambda self: self.spec._step_width)

    def _decode(self, column: Column, context: Context) -> Values:
        values = self.spec._decode(column, context)
        samples = list(rows_of(values))
        for key in reversed(self.lengths):
            found = context.sibling(key)
            lengths = Flat(found.values, offsets_of(found.counts))
            for row, items in enumerate(samples):
                sizes = lengths[row].tolist()
                if min(sizes, default=0) < 0 or sum(sizes) != len(items):
                    raise Misfit(row, f'has {len(items)} items, which "{key}" does not add up to.')
                samples[row] = [items[a:b] for a, b in pairwise(offsets_of(sizes).tolist())]
        return samples
