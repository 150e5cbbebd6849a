"""The `Hash` spec, which maps strings to the rows of an embedding table."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import codec
from ..codec.interface import Array, Column
from . import lists
from .blob import Blob
from .spec import Context, derived
from .values import Values


@dataclass(frozen=True, eq=False, repr=False)
class Hash(Blob):
    """One string, as the int64 that `tf.strings.to_hash_bucket_fast` gives.

    That is Fingerprint64, an algorithm from Google's FarmHash, so an embedding table that was
    trained in TensorFlow still fits. `VarLen(Hash(buckets))` reads any number of strings, and
    batches as a `Ragged`. A writer takes the strings.

    Args:
        buckets: Ids are from 0 to `buckets - 1`.
        default: Serves for a missing, kind-less or empty feature: a string to hash, or an id.
            An empty string in the file is a value, and is hashed.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> with tio.TFRecordWriter("words.tfrecord") as writer:
        ...     writer.write({"words": ["Hello", "TensorFlow", "2.x"]})
        >>> tio.TFRecordDataset("words.tfrecord", {"words": tio.VarLen(tio.Hash(3))})[0]
        {'words': tensor([0, 2, 2])}
    """

    buckets: int
    pad: Any = field(default=None, init=False)
    stack: bool = field(default=True, init=False)

    _dtype = "int64"
    _shape = ()
    _buckets = derived(lambda self: self.buckets)

    def __post_init__(self) -> None:
        if isinstance(self.buckets, bool) or not hasattr(self.buckets, "__index__"):
            raise TypeError(f"buckets must be an integer, not {self.buckets!r}.")
        self._set("buckets", operator.index(self.buckets))
        if not 0 < self.buckets < 2**63:
            raise ValueError(f"buckets must be from 1 to 2**63 - 1, not {self.buckets}.")
        if isinstance(self.default, str):
            self._set("default", self.default.encode())
        super().__post_init__()

    def _decode(self, column: Column, context: Context) -> Values:
        counts, found = column.counts, column.values
        if not column.is_hashed:
            found = self._decode_blobs(column.data, column.values, context)
        if column.width == 1 or not len(counts):
            return found
        self._check_counts(column)
        ids = context.allocate((len(counts),), np.dtype(np.int64))
        ids[:] = self._default()
        ids[counts == 1] = found
        return ids

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Array:
        ids = context.allocate((len(spans),), np.dtype(np.int64))
        codec.active().hash_buckets(data, spans, self.buckets, ids)
        return ids

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        if not lists.is_text(value):
            raise ValueError("a hash cannot be undone, so give the string")
        strings, shape = lists.flat_strings(value)
        if len(strings) != 1:
            raise ValueError(f"its shape is {shape}, not ()")
        return strings
