"""The `Audio` spec, which decodes sound files with soundfile and resamples them with soxr."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..codec import sounds
from ..codec.interface import Allocate, Array, Undecodable
from ..errors import positive
from . import calls
from .blob import Blob
from .encoded import Encoded
from .spec import Context, derived
from .values import Values, concatenate

MAX_SAMPLES = 1 << 28
"""The most that a sound may have over all channels, as stored or resampled: 1 GiB of float32."""

_MAX_RATE = 1 << 24
_FILTER_REACH = 256  # soxr's filter reaches about half as far, in samples at the lower rate.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audio(Encoded):
    """One WAV, FLAC, Ogg or MP3 file, decoded to float32 `[n]`. A batch is a `Ragged`.

    It needs the extra `torchrec_io[audio]`.

    Args:
        max_length: A longer sound is cut to this many samples, counted after resampling. Little
            else is decoded.
        crop: Where to cut: "start", "center" or "random".
        sample_rate: Resamples to this rate. None keeps each sound's own.
        channels: 1 averages the stored channels. More give `[n, channels]`, and repeat a mono one.
        default: Serves for a missing or empty feature: an encoded sound, or samples.
        pad: Makes a batch `[B, longest]`, padded with this value.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> import soundfile
        >>> soundfile.write("second.flac", torch.zeros(8000).numpy(), 8000)
        >>> features = {"speech": tio.Audio(sample_rate=16_000)}
        >>> with tio.TFRecordWriter("speech.tfrecord", features) as writer:
        ...     writer.write({"speech": pathlib.Path("second.flac").read_bytes()})
        >>> tio.TFRecordDataset("speech.tfrecord", features)[0]["speech"].shape
        torch.Size([16000])
    """

    max_length: int | None = None
    crop: Literal["start", "center", "random"] = "start"
    sample_rate: int | None = None
    channels: int = 1

    # These two of the base class's fields are not arguments here.
    decode: Any = field(default=None, init=False)
    stack: bool = field(default=True, init=False)

    _dtype = "float32"
    _shape = derived(lambda self: (None,) if self.channels == 1 else (None, self.channels))
    _is_ragged = derived(lambda self: self.pad is None)
    _is_dense = derived(lambda self: self.pad is not None)

    def __post_init__(self) -> None:
        self._set("max_length", positive("max_length", self.max_length))
        self._set("sample_rate", positive("sample_rate", self.sample_rate))
        self._set("channels", positive("channels", self.channels, required=True))
        if self.crop not in ("start", "center", "random"):
            raise ValueError(f'crop must be "start", "center" or "random", not {self.crop!r}.')
        if self.crop != "start" and self.max_length is None:
            raise ValueError("crop= needs max_length=, the number of samples to cut to.")
        for name in ("soundfile", "soxr") if self.sample_rate else ("soundfile",):
            sounds.library(name)
        Blob.__post_init__(self)  # There is no `decode` to check, and any samples are a default.

    def _decode_value(self, encoded: Any) -> Array:
        with sounds.opened(encoded) as sound:
            length = self._length(sound.frames, sound.rate, sound.channels)
            return self._crop(sound.read, sound.frames, sound.rate, length)

    def _length(self, frames: int, rate: int, channels: int) -> int:
        """Check what a header says, and return the sound's length after resampling."""
        length = (2 * frames * (self.sample_rate or rate) + rate) // (2 * rate)  # As soxr rounds.
        if max(frames * channels, length * self.channels) > MAX_SAMPLES or rate > _MAX_RATE:
            raise Undecodable(
                f"holds a sound whose header claims {frames * channels:,} samples at {rate:,} Hz. "
                f"The limit is {MAX_SAMPLES:,}, before and after resampling, at up to "
                f"{_MAX_RATE:,} Hz. If the header is right, read it with Encoded."
            )
        if self.channels > 1 and channels not in (1, self.channels):
            raise Undecodable(
                f"holds a sound of {channels} channels, not {self.channels}. "
                "channels=1 averages any number."
            )
        return length

    def _crop(
        self, read: Callable[[int, int], Array], frames: int, rate: int, length: int
    ) -> Array:
        """Return the sample. `read(start, stop)` gives stored frames as `[n, channels]`."""
        count, start = min(length, self.max_length or length), 0
        if self.crop == "center":
            start = (length - count) // 2
        elif self.crop == "random":
            start = calls.draw("crop of a sound") % (length - count + 1)
        if (target := self.sample_rate or rate) == rate:
            return self._mixed(read(start, start + count))
        # The crop is resampled with enough around it to equal that part of the whole. For that it
        # must also begin at an instant where both rates have a sample.
        reach, period = _FILTER_REACH * math.ceil(rate / target), rate // math.gcd(rate, target)
        first = max(start * rate // target - reach, 0) // period * period
        stop = min((start + count) * rate // target + reach, frames)
        sound = sounds.library("soxr").resample(self._mixed(read(first, stop)), rate, target)
        return sound[start - first * target // rate :][:count]  # type: ignore[no-any-return]

    def _mixed(self, sound: Array) -> Array:
        if self.channels > 1:
            return sound if sound.shape[1] > 1 else sound.repeat(self.channels, axis=1)
        # Adding whole channels is several times quicker than a mean along each short row.
        first, *others = sound.T
        return sum(others, first) / np.float32(sound.shape[1]) if others else first  # type: ignore[no-any-return]

    def _default(self) -> Any:
        if self.default == ():
            return np.empty((0, *self._shape[1:]), np.float32)
        return super()._default()[: self.max_length]

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        return list(self._each((data[start:end].data for start, end in spans.tolist()), context))

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        if self._is_ragged:
            return concatenate(values, None, allocate)
        return super()._batch(values, allocate)

    def _for_lengths(self) -> "Audio":
        """Return a spec whose samples are as long as the uncropped sounds."""
        return _Headers(sample_rate=self.sample_rate, channels=self.channels, default=self.default)

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        stored = super()._encode(value, siblings)
        with sounds.opened(memoryview(stored[0])):
            return stored


class _Headers(Audio):
    """Reads only each sound's header, and gives an array of its length that holds nothing."""

    def _crop(
        self, read: Callable[[int, int], Array], frames: int, rate: int, length: int
    ) -> Array:
        return np.empty((length, 0), np.float32)
