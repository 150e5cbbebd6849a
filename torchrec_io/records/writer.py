"""Writing payloads into shards that appear only when all are complete."""

import os
import warnings
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..codec.reference import frame
from ..storage.cache import partial_path
from ..storage.compression import WINDOW_BITS
from ..storage.files import LocalPath, StrPath
from ..storage.locate import locate
from ..storage.patterns import shard_name


class ShardWriter:
    def __init__(self, path: StrPath, compression: str | None, shard_size: int | None) -> None:
        if compression and str(compression).upper() not in WINDOW_BITS:
            raise ValueError(f'compression must be None, "GZIP" or "ZLIB", not {compression!r}.')
        if shard_size is not None and shard_size < 1:
            raise ValueError(f"shard_size must be at least 1, not {shard_size}.")
        location = locate(path)
        if not isinstance(location, LocalPath):
            raise ValueError(f"Cannot write to {location.name}: write locally, then upload.")
        if not location.basename or (shard_size is None and os.path.isdir(location.path)):
            raise IsADirectoryError(f"{location.name} is a folder. Give the name of a file.")
        self._path = Path(location.path)
        self._window_bits = WINDOW_BITS[compression.upper()] if compression else None
        self._shard_size = shard_size
        self._count = 0
        self._partials: list[Path] = []
        self._compressor: Any = None
        self._unclosed = weakref.finalize(self, _warn_unclosed, self._path, self._partials)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file: BinaryIO | None = None
        self._begin_shard()

    def write(self, payload: bytes) -> None:
        if self._file is None:
            raise ValueError("The writer is closed.")
        try:
            if self._count == self._shard_size:
                self._end_shard(self._file)
                self._begin_shard()
            header, footer = frame(payload)
            for part in (header, payload, footer):
                self._file.write(self._compressor.compress(part) if self._compressor else part)
        except BaseException:
            self.discard()  # Half a record may be out, so nothing can follow it.
            raise
        self._count += 1

    def close(self) -> list[Path]:
        """Give the shards their names, and return them."""
        if self._file is None:
            return []
        count = len(self._partials)
        paths = [self._path]
        if self._shard_size is not None:
            paths = [Path(shard_name(str(self._path), i, count)) for i in range(count)]
        try:
            self._end_shard(self._file)
            for partial, path in zip(self._partials, paths, strict=True):
                os.replace(partial, path)
        finally:
            self.discard()
        return paths

    def discard(self) -> None:
        """Remove whatever has not been given its name."""
        self._unclosed.detach()
        if self._file is not None:
            with suppress(OSError):  # On a full disk, closing fails too.
                self._file.close()
            self._file = None
        while self._partials:
            self._partials.pop().unlink(missing_ok=True)

    def _begin_shard(self) -> None:
        partial = partial_path(self._path.parent)
        self._file = open(partial, "xb")  # noqa: SIM115
        self._partials.append(partial)
        self._count = 0
        if self._window_bits:
            self._compressor = zlib.compressobj(wbits=self._window_bits)

    def _end_shard(self, file: BinaryIO) -> None:
        if self._compressor:
            file.write(self._compressor.flush())
        file.flush()
        os.fsync(file.fileno())
        file.close()


def _warn_unclosed(path: Path, partials: list[Path]) -> None:
    if partials:
        warnings.warn(
            f"The writer for {path} was never closed, so the file was not created. Its unfinished "
            f"data is in {', '.join(map(str, partials))}. Use `with`, or call close().",
            stacklevel=1,
        )
