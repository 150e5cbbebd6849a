"""Going on when files vanish from the cache."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...errors import CorruptRecordError
from ..threads import pause

_T = TypeVar("_T")

_REFILLS = 8


class CacheGone(Exception):
    """An index or an inflated copy cannot be read any more, and may have to be made again."""


def healing(read: Callable[[], _T], refill: Callable[[bool], None]) -> _T:
    """Caches get cleared during long jobs. While that is why `read` fails, call `refill(is_last)`.

    Once is not enough, since an `rm -r` that is still running takes the new files too.
    """
    for attempt in range(_REFILLS):
        with suppress(CacheGone):
            return read()
        pause(0.001 * (2**attempt - 1))
        with suppress(CacheGone):
            refill(attempt == _REFILLS - 1)
    try:
        return read()
    except CacheGone as gone:
        raise CorruptRecordError(*gone.args) from None
