"""Retrying when cache files vanish, as they do if the cache is cleared during a long job."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...errors import CorruptRecordError
from ..threads import pause

_T = TypeVar("_T")

# `mkdir` raises FileExistsError if a folder that it found is gone when it looks again.
_VANISHED = (FileNotFoundError, FileExistsError)


class CacheGone(Exception):
    """An index or an inflated copy cannot be read any more, and may have to be rebuilt."""


def with_retries(
    work: Callable[[], _T],
    errors: tuple[type[Exception], ...] = _VANISHED,
    *,
    retries: int = 12,
    backoff: float = 0.0005,
    refill: Callable[[bool], None] = lambda is_last: None,
) -> _T:
    """Return `work()`. After one of `errors`, back off, call `refill(is_last)` and try again.

    One retry is not enough, since an `rm -r` that is still running deletes the new files too.
    """
    for attempt in range(retries):
        with suppress(*errors):
            return work()
        pause(backoff * (2**attempt - 1))
        with suppress(*errors):
            refill(attempt == retries - 1)
    return work()


def healing(read: Callable[[], _T], refill: Callable[[bool], None]) -> _T:
    """Return `read()`, calling `refill(is_last)` to rebuild the cache after each `CacheGone`."""
    try:
        return with_retries(read, (CacheGone,), retries=8, backoff=0.001, refill=refill)
    except CacheGone as gone:
        raise CorruptRecordError(*gone.args) from None
