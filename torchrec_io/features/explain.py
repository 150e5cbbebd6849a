"""The error messages about a record's features."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from ..codec import messages
from ..codec.images.formats import format_of
from ..codec.interface import Kind, Misfit, ParseError
from ..errors import FeatureError, UndecodableError, printable
from ..records.records import Records
from .fields import Field
from .lists import STORED_DTYPES

Name: TypeAlias = tuple[str, bool] | None
"""A feature's key and whether it is a feature list; or None, for a record that is a bare value."""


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
    if name := format_of(payload):
        return f"For a bare {name} image pass features=Image(), or else features=bytes."
    if resembles_tensor(payload):
        return "For a bare tensor pass features=SerializedTensor(), or else features=bytes."
    return "Read its payloads with features=bytes, and parse them in a transform."


def resembles_tensor(value: bytes) -> bool:
    """Whether a value begins with a dtype and a shape, as a TensorProto does."""
    return value.startswith(b"\x08") and value[2:3] == b"\x12"


def parse_error(records: Records, error: ParseError) -> FeatureError:
    if error.key is None or error.found is None:
        return not_an_example(records, error.record)
    way_out = f"Read it as {STORED_DTYPES[error.found]}"
    if error.found is Kind.BYTES:
        way_out += ", or with Raw, SerializedTensor or Image"
    return FeatureError(
        f"{records.place(error.record)}: {named(error.key.name, error.key.is_list)} holds "
        f"{_with_article(error.found)}, but its spec reads {_with_article(error.key.kind)}. "
        f"{way_out}."
    )


def _with_article(kind: Kind) -> str:
    return f"{'an' if kind is Kind.INT64 else 'a'} {kind!s}"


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
        raise misfit_error(records, field, misfit) from None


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
    close = difflib.get_close_matches(key, names, 1)
    guess = f' Did you mean "{close[0]}"?' if close else ""
    return f"no {subject}.{guess} The record has: {_listed(names)}. {optional}"


def _names(payload: bytes) -> list[str]:
    """Return the names of a record's features. One that is no Example has none."""
    if is_foreign(payload):
        return []
    return sorted(printable(name.decode(errors="replace")) for name, _ in entries(payload))


def _listed(names: list[str]) -> str:
    shown = [*names[:30], "..."] if len(names) > 30 else names
    return ", ".join(shown) or "no features"
