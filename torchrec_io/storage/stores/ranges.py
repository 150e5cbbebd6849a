"""A range of a remote file on its way, and the ways in which an answer can be the wrong one."""

import threading
from collections.abc import Awaitable, Callable, Container
from typing import NamedTuple, TypeAlias

Sink: TypeAlias = Callable[[bytes], object]


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


class Stamp(NamedTuple):
    """Which version of a file a response says it is of."""

    tag: str
    place: str = ""
    """Where redirects led, since tags from two places cannot be compared."""


class WrongAnswer(Exception):
    """Asking again would not help."""


class RangeIgnored(WrongAnswer):
    """The server answered a request for a part with the whole file."""


class Changed(WrongAnswer):
    """The file is not the one that was opened."""


class Unfamiliar(WrongAnswer):
    """The response has the new stamp `args[0]`. Its content may still be the same."""


class Range:
    """Passes bytes to a sink as they arrive, so that a second attempt goes on from `at`."""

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
        self._delivering = threading.Lock()
        self.is_stamped = False
        self.may_skip = may_skip
        """Whether to read through a whole file, if that is all that the server sends."""
        self.step = stop - start
        """How much to ask for at once, of a backend that delivers all or nothing."""

    def admit(self, size: int | None, stamp: Stamp) -> None:
        """Raise unless a response, by the file size and stamp it gives, is of the opened file."""
        if size not in (None, self._size):
            raise Changed
        if stamp.tag and self._tags is not None and stamp.tag not in self._tags:
            raise Unfamiliar(stamp)
        self.is_stamped = bool(stamp.tag)

    def receive(self, piece: bytes) -> None:
        with self._delivering:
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
        """A request outlives a Ctrl-C on fsspec's thread, but must not reach its sink any more."""
        with self._delivering:
            self._sink = None
