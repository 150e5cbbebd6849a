"""What `on_error` does about a damaged record, or a value that cannot be decoded."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from ..errors import CorruptRecordError, TFRecordError, UndecodableError
from ..records.records import warn_of, without_advice
from .batch.rows import Lazy

_T = TypeVar("_T")

MAX_RUN = 100
"""So many bad samples in a row are no accident."""


def attempt(make: Callable[[], _T]) -> _T | TFRecordError:
    """Return samples, or the error if one of them is bad. Any other error is raised."""
    try:
        return make()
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


def replacing(
    make: Callable[[], Sequence[Any]],
    choices: Callable[[int], Iterable[Callable[[], Sequence[Any]]]],
    count: int,
    action: str,
) -> Sequence[Any]:
    """Return what `make` gives or, if a sample is bad, each row's first choice that is sound.

    A choice makes one sample, and a row's first is the row itself.
    """
    if not isinstance(samples := attempt(make), TFRecordError):
        return samples
    singles = []
    for row in range(count):
        errors = []
        for choice in islice(choices(row), MAX_RUN):
            if not isinstance(single := attempt(choice), TFRecordError):
                singles.append(single)
                break
            errors.append(single)
        else:
            raise too_many(errors[0])
        if errors:
            warn_of(action, errors[0])
    return Lazy(lambda row: singles[row][0], count)
