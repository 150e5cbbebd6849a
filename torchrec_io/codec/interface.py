"""What both engines are asked to parse or encode, and the columns that they give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Like `np.empty`. The caller chooses where results live: shared memory, for one."""

NO_DATA = np.empty(0, np.uint8)


class Kind(IntEnum):
    """The list that a feature holds, by its field number."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3

    def __str__(self) -> str:
        return f"{self.name.lower()}_list"


class Key(NamedTuple):
    """A feature, or a SequenceExample's feature list, to read."""

    name: str
    kind: Kind
    is_list: bool = False
    prefix: bytes = b""
    """What each value of a key with a `form` has in front of its array, such as a header."""
    buckets: int = 0
    """Unless 0, an engine may give what `hash_buckets` would, instead of the bytes values."""
    form: tuple[np.dtype[Any], tuple[int, ...]] | None = None
    """The dtype and shape that each record's values are, byte for byte, once any prefix is off.

    If they all are, an engine may give a finished `[records, *shape]` array instead of a `Column`.
    """


class Rule(NamedTuple):
    """The plain values that an engine may encode by itself for one feature. By default, none."""

    kind: int = 0
    low: int = 0
    high: int = 0
    """The bounds of an integer."""
    size: int = 0
    is_fixed: bool = False
    """Whether there are exactly `size` values, and not any multiple of it."""
    is_text: bool = False
    """Whether strings must be `str`."""


class Query:
    """The keys to read from each record. No two may share both name and `is_list`."""

    def __init__(self, keys: Iterable[Key], *, sequence: bool = False) -> None:
        self.keys = tuple(keys)
        # An Example has no feature lists, so their field is skipped unread unless it is wanted.
        self.sequence = sequence or any(key.is_list for key in self.keys)
        self.memo: Any = None
        """Whatever an engine wants to keep from one batch to the next."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "memo": None}


@dataclass(slots=True)
class Column:
    """One key's values over a batch. A row is a record or, in a feature list, a step."""

    values: Array
    """int64 or float32 `[n]`. For bytes, `[n, 2]`: where each value starts and ends in `data`."""
    data: Array
    """For bytes, the values end to end."""
    counts: Array
    """The number of values in each row."""
    width: int | None
    """The count that all rows share, if they do."""
    steps: Array | None = None
    """For a feature list, the number of rows in each record."""
    is_hashed: bool = False
    """Whether `values` are the ids of bytes values, in the key's buckets."""

    @staticmethod
    def of(values: Array, data: Array, counts: Array, steps: Array | None = None) -> "Column":
        return Column(values, data, counts, common_count(counts), steps)


class Parsed(NamedTuple):
    columns: list[Any]
    """For each key a `Column` or, if it has a `form`, perhaps an array."""
    has_others: bool
    """Whether some record holds a key that the query did not ask for."""


class Undecodable(ValueError):
    """A stored value, such as an image, is damaged. The message completes 'feature "name" ...'."""


class Misfit(ValueError):
    """A row does not fit its spec. `problem` completes the sentence 'feature "name" ...'.

    `undecodable` says that the fault is in this one value and not in the spec, so that `on_error`
    may pass over it.
    """

    def __init__(
        self, row: int, problem: str, *, missing: bool = False, undecodable: bool = False
    ) -> None:
        super().__init__(problem)
        self.row, self.problem = row, problem
        self.missing, self.undecodable = missing, undecodable

    @staticmethod
    def of(row: int, error: ValueError) -> "Misfit":
        return Misfit(row, str(error), undecodable=isinstance(error, Undecodable))

    def in_sequence(self, row: int, item: str) -> "Misfit":
        """Return the misfit of a sequence in `row`, of which this is one `item`, as "step 3"."""
        advice = " Pass default= if that is allowed." if self.missing else ""
        return Misfit(row, f"at {item} {self.problem}{advice}", undecodable=self.undecodable)


class ParseError(Exception):
    """A record is malformed (`key` is None), or holds the kind `found` under `key`."""

    def __init__(self, record: int, key: Key | None = None, found: Kind | None = None) -> None:
        super().__init__(record, key, found)
        self.record, self.key, self.found = record, key, found


def common_count(counts: Array) -> int | None:
    """Return the value that all `counts` have, if there is one."""
    # Comparing bytes is several times quicker than NumPy's reduction, and keeps the GIL.
    is_common = len(counts) and counts.tobytes() == counts[:1].tobytes() * len(counts)
    return int(counts[0]) if is_common else None
