"""Reads any part of a sound file with soundfile, with the values that it has in the whole."""

import importlib
import io
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .interface import Array, Undecodable

_WARM_UP, _OGG_PAGE = 1 << 15, 1 << 19  # In frames: more than a decoder remembers, or a page holds.
# libsndfile reads a WAV or an Ogg that was cut short as a shorter sound, and only logs it.
_WAV_IS_CUT = re.compile(r"^data : (\d+) \(should be", re.MULTILINE)
_OGG_IS_CUT = re.compile(r"(?=.*Junk after)(?=.*end-of-stream)", re.DOTALL | re.IGNORECASE)
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # Programs that write to a pipe put at least this.
_MP3_HAS_LENGTH = re.compile(rb"\0{8}(Xing|Info)")
_CUT_SHORT = "holds a sound that is cut short. Encoded can read what is left of it."

_this_thread = threading.local()


def library(name: str) -> Any:
    """Import one of the audio extra's libraries."""
    try:
        return sys.modules.get(name) or importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"Audio needs {name}: pip install 'torchrec_io[audio]'") from error


class Sound:
    """An open sound file. It may be read once."""

    def __init__(self, file: Any, encoded: memoryview) -> None:
        self._file, self._encoded, self._format = file, encoded, file.format
        self.frames, self.rate, self.channels = file.frames, file.samplerate, file.channels
        self._can_seek = file.seekable()
        # Or it would seek after each read, which decodes a block of FLAC once more.
        file.seekable = lambda: False
        if self._is_cut():
            raise Undecodable(_CUT_SHORT)

    def _is_cut(self) -> bool:
        if self._format in ("WAV", "WAVEX") and (cut := _WAV_IS_CUT.search(self._file.extra_info)):
            return int(cut[1]) < _UNKNOWN_WAV_SIZE
        return self._format == "OGG" and bool(_OGG_IS_CUT.match(self._file.extra_info))

    def read(self, start: int, stop: int) -> Array:
        """Return the frames from `start` to `stop`, as float32 `[n, channels]`."""
        if first := max(self._seek_point(start), 0):
            self._file.seek(first)
        found: Array = self._file.read(stop - first, "float32", always_2d=True)
        # Without a Xing header, an MP3's length is only an estimate.
        is_short = len(found) < stop - first
        if is_short and (self._format != "MP3" or _MP3_HAS_LENGTH.search(self._encoded)):
            raise Undecodable(_CUT_SHORT)
        return found if first == start else found[start - first :].copy()

    def _seek_point(self, start: int) -> int:
        """Return where to begin decoding. After a seek, a lossy format's first frames are wrong."""
        if self._format == "MP3":  # Below 32 kHz, mpg123 prints errors for most seeks.
            return start - _WARM_UP if self.rate >= 32_000 else 0
        if self._format == "OGG":  # A seek into the last page lands in the wrong place.
            return min(start - _WARM_UP, int(self.frames) - _OGG_PAGE)
        return start if self._can_seek else 0


@contextmanager
def opened(encoded: memoryview) -> Iterator[Sound]:
    """Read a sound's header, and turn whatever goes wrong with it into an `Undecodable`."""
    soundfile = library("soundfile")
    try:
        with soundfile.SoundFile(_as_file(encoded)) as file:
            yield Sound(file, encoded)
    except soundfile.LibsndfileError as error:
        raise Undecodable(
            f"holds no sound that can be decoded: {error.error_string.rstrip('.')}. It begins "
            f"{bytes(encoded[:8])!r}. For bare samples use Raw; for another format, Encoded."
        ) from error


class _Scratch:
    """A file in memory, which one thread of one process uses for sound after sound."""

    def __init__(self) -> None:
        self.pid, self.descriptor = os.getpid(), os.memfd_create("sound")
        weakref.finalize(self, os.close, self.descriptor).atexit = False


def _as_file(encoded: memoryview) -> int | io.BytesIO:
    """Return a file with these bytes: if possible a descriptor, which libsndfile will close.

    It reads a `BytesIO` through Python, and so waits for the GIL up to a hundred times a sound.
    """
    with suppress(AttributeError, OSError):  # Only Linux has memfd_create.
        scratch = getattr(_this_thread, "scratch", None)
        if scratch is None or scratch.pid != os.getpid():
            scratch = _this_thread.scratch = _Scratch()
        os.ftruncate(scratch.descriptor, len(encoded))
        os.lseek(scratch.descriptor, 0, os.SEEK_SET)
        if os.pwrite(scratch.descriptor, encoded, 0) == len(encoded):
            return os.dup(scratch.descriptor)
    return io.BytesIO(encoded)
