"""One record's features, as plain Python values."""

from typing import Any, NamedTuple

from ..codec import reference
from ..codec.interface import Kind
from ..errors import printable
from ..features.explain import is_foreign


class Feature(NamedTuple):
    kind: Kind | None
    values: list[Any]


class Record(NamedTuple):
    features: dict[str, Feature]
    lists: dict[str, list[Feature]]

    @property
    def integers(self) -> dict[str, list[int]]:
        return {
            name: values for name, (kind, values) in self.features.items() if kind is Kind.INT64
        }


def text(name: str, value: Any, class_names: dict[str, list[str]]) -> str:
    """Put one of a feature's values into a few words."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        names = class_names.get(name, [])
        return printable(names[value]) if 0 <= value < len(names) else str(value)
    string = value.decode(errors="surrogateescape")
    if not string.isprintable() and len(value) in (1, 2, 4, 8):  # A number, from tobytes().
        return str(int.from_bytes(value, "little", signed=True))
    return printable(string[:40])


def parse(payload: bytes) -> Record | None:
    """Return None for anything but an Example or a SequenceExample."""
    if is_foreign(payload):
        return None
    record = Record({}, {})
    found = reference.entries(payload, True) or reference.entries(payload, False) or {}
    for (key, is_list), messages in sorted(found.items()):
        name = key.decode(errors="backslashreplace")
        steps = [Feature(kind, list(values)) for kind, values in map(reference.contents, messages)]
        if is_list:
            record.lists[name] = steps
        else:
            record.features[name] = steps[0]
    return record
