"""One record's features, as plain Python values."""

from typing import Any, NamedTuple

from ..codec import reference
from ..codec.interface import Kind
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
