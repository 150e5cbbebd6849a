"""What `on_error` does about a damaged record, or a value that cannot be decoded."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ..codec.interface import Allocate, Array
from ..errors import CorruptRecordError, TFRecordError, UndecodableError
from ..features.columns import Picks
from ..records.records import warn_of, without_advice
from ..records.spans import ramp
from .batch.samples import Samples, pick

_T = TypeVar("_T")

MAX_RUN = 100
"""After this many bad samples in a row, the data or the spec is taken to be wrong."""


def _attempt(read: Callable[..., _T], *arguments: object) -> _T | TFRecordError:
    """Return samples, or the error if one of them is bad. Any other error is raised."""
    try:
        return read(*arguments)
    except (CorruptRecordError, UndecodableError) as error:
        if error.record is None:  # A whole file has changed, or is of another kind.
            raise
        return error


def too_many(last: TFRecordError) -> TFRecordError:
    cause = "data is damaged" if isinstance(last, CorruptRecordError) else "spec is wrong"
    return type(last)(
        f"{without_advice(last)} So are the other samples that were tried, "
        f"up to {MAX_RUN} in a row, so the {cause} and on_error does not pass over them."
    )


def split_at_bad(
    read: Callable[[Array], _T], rows: Array, skips: bool = True
) -> Iterator[tuple[Array, _T | TFRecordError]]:
    """Yield runs of sound rows with their samples and, if it `skips`, each bad row's error."""
    outcome = _attempt(read, rows) if skips else read(rows)
    if isinstance(outcome, TFRecordError) and len(rows) > 1:
        for half in np.array_split(rows, 2):
            yield from split_at_bad(read, half)
    else:
        yield rows, outcome


def replacing(
    read: Callable[[Array, int], Samples], count: int, action: str, allocate: Allocate
) -> Samples:
    """Read `count` rows, and replace each bad one by the first of its stand-ins that is sound.

    `read(rows, 0)` reads the rows themselves, and `read(row, n)` the n-th stand-in of one.
    """
    parts: list[Samples] = []
    for rows, outcome in split_at_bad(lambda rows: read(rows, 0), np.arange(count)):
        if isinstance(error := outcome, TFRecordError):
            for number in range(1, MAX_RUN):
                if not isinstance(outcome := _attempt(read, rows, number), TFRecordError):
                    break
            else:
                raise too_many(error)
            warn_of(action, error)
        parts.append(outcome)  # type: ignore[arg-type]
    if len(parts) == 1:
        return parts[0]
    return pick(parts, Picks(*ramp(np.array(list(map(len, parts))))), allocate)
