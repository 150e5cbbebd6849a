"""The error messages about a record's features, and the warning of a misspelt one."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from typing import Any, TypeAlias

from ..codec import messages
from ..codec.images.formats import format_of
from ..codec.interface import Column, Kind, Misfit, ParseError
from ..errors import FeatureError, UndecodableError, place, printable, warn
from ..records.records import Records
from .contents import Contents, is_sound, kind_of, resembles_tensor
from .fields import Field
from .lists import STORED_DTYPES

Name: TypeAlias = tuple[str, bool] | None
"""A feature's key and whether it is a feature list; or None, for a record that is a bare value."""
# A decoder stops looking once it has seen so many records, bytes or new names.
_RECORDS, _BYTES, _NAMES = 128, 1 << 22, 1000


def entries(payload: bytes) -> dict[tuple[bytes, bool], Any]:
    """Return all that can be read of a payload, as a SequenceExample or else as an Example."""
    return messages.entries(payload, True) or messages.entries(payload, False) or {}


def is_foreign(payload: bytes) -> bool:
    """Whether a payload is something other than an Example or a SequenceExample.

    Many other protos do parse as one, with their fields unknown or taken for names.
    """
    found = entries(payload)
    if any(messages.contents(feature)[0] for steps in found.values() for feature in steps):
        return False
    if not found:
        return payload not in (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0")
    return not all(name.decode(errors="surrogateescape").isprintable() for name, _ in found)


def about(name: Name, problem: str) -> str:
    """Put a subject in front of a `Misfit`'s problem."""
    if name is None:
        return f"the record {problem}".replace("Fixed(bytes)", "features=bytes")
    return f"{named(*name)} {problem}"


def not_an_example(records: Records, row: int) -> FeatureError:
    payload = records.payload(row)
    return FeatureError(
        f"{records.place(row)}: the record is no Example or SequenceExample; it begins "
        f"{payload[:16]!r}. {_how_to_read(payload)}"
    )


def _how_to_read(payload: bytes) -> str:
    if kind := kind_of(payload):
        is_image = kind == f"{format_of(payload)} image"
        spec = "Image()" if is_image else "Audio()" if is_sound(kind) else "Encoded(decode)"
        return f"For a bare {kind} pass features={spec}, or else features=bytes."
    if resembles_tensor(payload):
        return "For a bare tensor pass features=SerializedTensor(), or else features=bytes."
    return "Read its payloads with features=bytes, and parse them in a transform."


def bad_images(name: Name, found: Contents) -> list[str]:
    """Return a line for each of the first bad images, and what to do; or else nothing."""
    if not (found.are_images and (count := found.bad_images)):
        return []
    listed = len(found.first_bad)
    some = f"These are the first {listed} of {count:,}. " if count > listed else ""
    return [
        *(f"{place(*at)}: {about(name, problem)}" for at, problem in found.first_bad),
        f'{some}on_error="skip" on a stream, or "replace" on a dataset, reads past bad images. '
        "`torchrec-io verify --decode` finds them all.",
    ]


def parse_error(records: Records, error: ParseError) -> FeatureError:
    if error.key is None or error.found is None:
        return not_an_example(records, error.record)
    way_out = f"Read it as {STORED_DTYPES[error.found]}"
    if error.found is Kind.BYTES:
        way_out += ", or with Raw, SerializedTensor or Image"
    return FeatureError(
        f"{records.place(error.record)}: {named(error.key.name, error.key.is_list)} is stored as "
        f"{error.found!s}, but its spec reads {error.key.kind!s}. {way_out}."
    )


def misfit_error(records: Records, field: Field, misfit: Misfit) -> FeatureError:
    """Turn a spec's `Misfit` into an error that names the record and the feature."""
    subject = named(field.key, field.spec._is_list)
    if misfit.missing:
        problem = _missing(records.payload(misfit.row), field.key, subject)
    elif field.path:
        problem = f"{subject} {misfit.problem}"
    elif names := _names(records.payload(misfit.row)):
        return FeatureError(
            f"{records.place(misfit.row)}: the record is no bare value, but an Example with: "
            f'{_listed(names)}. Name the one to read, as in features={{"name": {field.spec!r}}}.'
        )
    else:
        problem = about(None, misfit.problem)
    message = f"{records.place(misfit.row)}: {problem}"
    if misfit.undecodable:
        return UndecodableError(message, int(misfit.row))
    return FeatureError(message)


@contextmanager
def naming(records: Records, field: Field) -> Iterator[None]:
    """Raise a `Misfit` from within the block as its `misfit_error`."""
    try:
        yield
    except Misfit as misfit:
        raise misfit_error(records, field, misfit) from misfit.__cause__


def suggestion(name: object, names: Collection[str], cutoff: float = 0.6) -> str:
    """Return a sentence that offers one of `names` in place of `name`, if any is like it."""
    close = [other for other in names if other.endswith(f"/{name}")]
    close = close or difflib.get_close_matches(str(name), names, 1, cutoff)
    guess = close[0] if close else near_match(str(name), names)
    return f' Did you mean "{guess}"?' if guess else ""


def unknown_name_error(subject: str, name: object, names: Collection[str]) -> ValueError:
    """Return the error for a name that is not among `names`, with a suggestion."""
    guess, listed = suggestion(name, names), ", ".join(names) or "none"
    return ValueError(printable(f'{subject} "{name}".{guess} There are: {listed}.'))


def named(name: str, is_list: bool) -> str:
    """Return a feature's name as messages give it, such as 'feature "label"'."""
    return f'{"feature list" if is_list else "feature"} "{printable(name)}"'


def _missing(payload: bytes, key: str, subject: str) -> str:
    optional = "Pass default= if the feature is optional."
    if is_foreign(payload):
        way_out = _how_to_read(payload)
        return f"no {subject}: the record seems to be no Example at all. {way_out}"
    found = entries(payload)
    if (key.encode(), False) in found:
        return f"{subject} has no value. {optional}"
    if (key.encode(), True) in found:
        return f"no {subject}, but a feature list of that name. Read it with FeatureList."
    names = _names(payload)
    return f"no {subject}.{suggestion(key, names)} The record has: {_listed(names)}. {optional}"


def _names(payload: bytes) -> list[str]:
    """Return the names of a record's features. One that is no Example has none."""
    if is_foreign(payload):
        return []
    return sorted(printable(name.decode(errors="replace")) for name, _ in entries(payload))


def _listed(names: list[str]) -> str:
    shown = [*names[:30], "..."] if len(names) > 30 else names
    return ", ".join(shown) or "no features"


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
        new = {name: row for name, row in places.items() if name not in self._names}
        for position, field in list(self._unseen.items()):
            if (field.key, field.spec._is_list) in places:
                self._unseen.pop(position, None)
                continue
            advice = _advice(field, new, records)
            # Of threads that race, only one gets the field.
            if advice and self._unseen.pop(position, None):
                warn(advice)
        self._names.update(new)


def _advice(field: Field, rows: dict[tuple[str, bool], int], records: Records) -> str | None:
    is_list = field.spec._is_list
    if (found := (field.key, not is_list)) in rows:
        has = "a plain feature" if is_list else "a feature list"
        advice = f"{has} of that name. Read it with {'VarLen' if is_list else 'FeatureList'}."
    elif near := near_match(field.key, (name for name, _ in rows)):
        found = (near, (near, True) in rows)
        advice = f'"{printable(near)}". Did you mean that?'
    else:
        return None
    result = "empty" if getattr(field.spec, "default", None) is None else "its default"
    return (
        f"No record so far has a {named(field.key, is_list)}, so it reads as {result}. "
        f"But {records.place(rows[found])} has {advice}"
    )
