"""The `Encoded` spec, for a format that the user's own function decodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codec import memory
from ..codec.interface import Array, Misfit, Undecodable
from ..errors import printable
from . import calls, dtypes
from .blob import Blob
from .spec import Context
from .values import Values, collect


@dataclass(frozen=True, eq=False, repr=False)
class Encoded(Blob):
    """One bytes value in any format, decoded by your function.

    An exception from `decode` makes a bad sample: a `FeatureError`, which `on_error` passes over.

    Args:
        decode: Maps bytes to a tensor or an array. Several threads call it at once. It may call
            `tio.rng()`, which starts from the same numbers for each value of one sample.
        default: Serves for a missing or empty feature: bytes to decode, a tensor or an array.
        pad: Pads a batch's arrays with this value, in every dimension, to the largest.
        stack: False makes a batch a list.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> spec = tio.Encoded(lambda encoded: torch.tensor(list(encoded[1:4])))
        >>> tio.TFRecordDataset("train.tfrecord", {"photo": spec})[0]
        {'photo': tensor([80, 78, 71])}
    """

    decode: Callable[[bytes], Any]

    _is_encoded = _is_media = True

    def __post_init__(self) -> None:
        if not callable(self.decode):
            raise TypeError(f"decode must be a function of bytes, not {self.decode!r:.60}.")
        if not (self.default is None or isinstance(self.default, bytes)):
            if (array := _as_array(self.default)) is None:
                raise TypeError(
                    f"default must be bytes, a tensor or an array, not {self.default!r:.60}: only "
                    "those tell its dtype and shape."
                )
            self._set("default", array.copy())
        super().__post_init__()

    def _default(self) -> Any:
        return self.default if isinstance(self.default, np.ndarray) else super()._default()

    def _decode_value(self, encoded: Any) -> Any:
        return self.decode(bytes(encoded))

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        values = (data[start:end].data for start, end in spans.tolist())
        # Each is copied, since the decoder may reuse its memory. Padding will copy them again.
        allocate = context.allocate if self.stack and self.pad is None else memory.empty
        return collect(self._each(values, context), len(spans), allocate)

    def _each(self, values: Iterable[Any], context: Context) -> Iterator[Array]:
        """Decode each value, with its sample's random numbers."""
        for row, (owner, value) in enumerate(zip(context.owners.tolist(), values, strict=True)):
            try:
                result = calls.call(self._decode_value, context.seeds, owner, "decoder", value)
            except MemoryError:  # It depends on the machine, so it must not change the samples.
                raise
            except Undecodable as error:
                raise Misfit.of(row, error) from error.__cause__
            except Exception as error:
                problem = f"cannot be decoded: its decoder raised {printable(repr(error)):.300}."
                raise Misfit(row, problem, undecodable=True) from error
            if (array := _as_array(result)) is None:
                raise Misfit(
                    row,
                    f"was decoded to {printable(repr(result)):.60}, but decode must return one "
                    "tensor or array of numbers. For several, read the key with a spec for each.",
                )
            yield array

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise ValueError(f"expected the encoded bytes, but found {type(value).__name__}")
        return [bytes(value)]


def _as_array(value: Any) -> Array | None:
    """Return a tensor or an array of numbers as an array, and None for anything else."""
    if not (isinstance(value, np.ndarray | np.generic) or hasattr(value, "detach")):
        return None
    try:
        array = dtypes.as_array(value)
        dtype = dtypes.DTYPES[dtypes.name_of(array.dtype.newbyteorder("="))]
    except (TypeError, ValueError):
        return None
    return array.astype(dtype, copy=False)
