"""Noticing a misspelt feature that would otherwise read as empty, or as its default."""

import re
import warnings
from collections.abc import Iterable
from difflib import SequenceMatcher

from ..codec import messages
from ..codec.interface import Column
from ..errors import printable
from ..records.records import Records
from .explain import named
from .fields import Field

# A decoder stops looking once it has seen so many records, bytes or new names.
_RECORDS, _BYTES, _NAMES = 128, 1 << 22, 1000


def near_match(name: str, others: Iterable[str]) -> str | None:
    """Return one of `others` that `name` seems to be a misspelling of."""
    return next((other for other in sorted(others) if _is_near(name.lower(), other.lower())), None)


def _is_near(a: str, b: str) -> bool:
    if re.findall(r"\d+", a) != re.findall(r"\d+", b):  # camera_1 is no misspelling of camera_2.
        return False
    if a.endswith(f"/{b}") or b.endswith(f"/{a}"):
        return True
    # Names in one group have most of their letters in common, so only the rest is compared.
    left, right = a.split("/"), b.split("/")
    for end in (0, -1):
        while left and right and left[end] == right[end]:
            del left[end], right[end]
    a, b = (re.sub(r"[\W_]", "", "".join(parts)) for parts in (left, right))
    return sorted(a) == sorted(b) or SequenceMatcher(None, a, b).ratio() >= 0.8


class SpellingCheck:
    """Warns if an optional feature is missing from the first records, but a similar name is there.

    It is over once all optional features have turned up, which is usually at the first batch, or
    when its budget is spent.
    """

    def __init__(self, fields: dict[int, Field], wanted: Iterable[tuple[str, bool]]) -> None:
        self._unseen = fields
        """The optional fields that no record has had yet, by their columns."""
        self._names = set(wanted)
        """The names that were asked for, or that have been compared with the unseen ones."""
        self._records, self._bytes, self._max_names = _RECORDS, _BYTES, len(self._names) + _NAMES

    @property
    def is_over(self) -> bool:
        is_spent = min(self._records, self._bytes, self._max_names - len(self._names)) <= 0
        return is_spent or not self._unseen

    def look(self, records: Records, columns: list[Column]) -> None:
        for position in list(self._unseen):
            column = columns[position]
            if len(column.values if column.steps is None else column.counts):
                self._unseen.pop(position, None)
        places: dict[tuple[str, bool], int] = {}
        for row in range(len(records)):
            if self.is_over or len(places) >= _NAMES:
                break
            payload = records[row : row + 1].payload(0)
            self._records, self._bytes = self._records - 1, self._bytes - len(payload)
            for name, is_list in messages.entries(payload, True) or ():
                places.setdefault((name.decode(errors="replace"), is_list), row)
        new = places.keys() - self._names
        for position, field in list(self._unseen.items()):
            if (field.key, field.spec._is_list) in places:
                self._unseen.pop(position, None)
                continue
            advice = _advice(field, new, places, records)
            # Of threads that race, only one gets the field.
            if advice and self._unseen.pop(position, None):
                warnings.warn(advice, stacklevel=1)
        self._names |= new


def _advice(
    field: Field, names: set[tuple[str, bool]], rows: dict[tuple[str, bool], int], records: Records
) -> str | None:
    is_list = field.spec._is_list
    if (found := (field.key, not is_list)) in names:
        has = "a plain feature" if is_list else "a feature list"
        advice = f"{has} of that name. Read it with {'VarLen' if is_list else 'FeatureList'}."
    elif near := near_match(field.key, (name for name, _ in names)):
        found = (near, (near, True) in names)
        advice = f'"{printable(near)}". Did you mean that?'
    else:
        return None
    result = "empty" if getattr(field.spec, "default", None) is None else "its default"
    return (
        f"No record so far has a {named(field.key, is_list)}, so it reads as {result}. "
        f"But {records.place(rows[found])} has {advice}"
    )
