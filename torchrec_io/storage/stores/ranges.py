"""A range request in progress, and the errors for responses that cannot be used."""

import threading
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple, TypeAlias

Sink: TypeAlias = Callable[[bytes], object]


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


class Version(NamedTuple):
    """The version of a file, according to a response. `tag` is an ETag or the like."""

    tag: str
    endpoint: str = ""
    """The URL that redirects led to. Tags from different endpoints cannot be compared."""


class UnusableResponse(Exception):
    """A response is wrong in a way that retrying would not fix."""


class RangeIgnored(UnusableResponse):
    """The server answered a request for a part with the whole file."""


class FileChanged(UnusableResponse):
    """The file is not the one that was opened."""


class UnknownVersion(UnusableResponse):
    """A response has the new `Version` in `args[0]`. The content may still be the same."""


class Range:
    """A byte range being downloaded into a sink. After a failure, a retry resumes from `at`."""

    def __init__(
        self,
        start: int,
        stop: int,
        size: int,
        tags: Container[str] | None,
        sink: Sink,
        may_skip: bool,
    ) -> None:
        self.at, self.stop = start, stop
        self._size, self._tags = size, tags
        self._sink: Sink | None = sink
        self._lock = threading.Lock()
        self.has_tag = False
        self.may_skip = may_skip
        """Whether to read through a whole file, if that is all that the server sends."""
        self.step = stop - start
        """How much to ask for at once, of a backend that delivers all or nothing."""

    def validate(self, size: int | None, version: Version) -> None:
        """Raise unless the file size and version in a response are those of the opened file."""
        if size not in (None, self._size):
            raise FileChanged
        if version.tag and self._tags is not None and version.tag not in self._tags:
            raise UnknownVersion(version)
        self.has_tag = bool(version.tag)

    def receive(self, piece: bytes) -> None:
        with self._lock:
            if self._sink is None:
                raise InterruptedError
            piece = piece[: self.stop - self.at]
            self._sink(piece)
            self.at += len(piece)

    async def receive_body(self, read: Callable[[], Awaitable[bytes]], start: int) -> None:
        """Take the rest of the range from a response whose body begins at byte `start`."""
        # The beginning of a whole file is as good as a range.
        if start > self.at or (start < self.at and not self.may_skip):
            raise RangeIgnored
        while self.at < self.stop:
            if not (piece := await read()):
                raise ConnectionError(f"the response ended at byte {start:,}")
            self.receive(piece[self.at - start :])
            start += len(piece)

    def close(self) -> None:
        """Detach the sink, since a request on fsspec's thread outlives a Ctrl-C."""
        with self._lock:
            self._sink = None
