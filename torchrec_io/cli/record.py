"""The commands' record decoder, which needs no specs and gives plain Python values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import PIL.Image

from ..codec import messages
from ..codec.interface import Kind
from ..errors import place, printable
from ..features import contents, explain
from ..records.records import Records

BARE = "the record"
"""The name of the only feature of a bare record, which holds the whole payload."""


class Feature(NamedTuple):
    kind: Kind | None = None
    values: Sequence[Any] = ()

    @property
    def blobs(self) -> Sequence[bytes]:
        """The values of a bytes list. Any other kind has none."""
        return self.values if self.kind is Kind.BYTES else ()

    def image_header(self) -> PIL.Image.Image | None:
        """Return the first value's header, if that value is an encoded image."""
        return contents.image_header(self.blobs[0]) if self.blobs else None


@dataclass
class Record:
    """A decoded record. A bare one is neither an Example nor a SequenceExample."""

    file: str
    number: int
    offset: int
    payload: bytes
    is_bare: bool
    features: dict[str, Feature]
    lists: dict[str, list[Feature]]

    @property
    def place(self) -> str:
        return place(self.file, self.number, self.offset)

    def get(self, name: str) -> Feature:
        """Return a feature, or an empty one if the record lacks it."""
        return self.features.get(name, Feature())

    @property
    def integers(self) -> dict[str, Sequence[int]]:
        return {name: f.values for name, f in self.features.items() if f.kind is Kind.INT64}


def decode(records: Records) -> Iterator[Record]:
    """Decode records one at a time. In a name, bytes that are not UTF-8 are escaped."""
    for i in range(len(records)):
        payload = records.payload(i)
        features, lists = {}, {}
        if is_bare := explain.is_foreign(payload):
            features[BARE] = Feature(Kind.BYTES, [payload])
        else:
            for (key, is_list), stored in sorted(explain.entries(payload).items()):
                name = key.decode(errors="backslashreplace")
                steps = [Feature(*messages.contents(message)) for message in stored]
                if is_list:
                    lists[name] = steps
                else:
                    features[name] = steps[0]
        yield Record(*records.origin(i), payload, is_bare, features, lists)


def label_text(name: str, value: Any, class_names: dict[str, list[str]]) -> str:
    """Format one value of the feature `name` as a short caption."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        names = class_names.get(name, [])
        return printable(names[value]) if 0 <= value < len(names) else str(value)
    string = value.decode(errors="surrogateescape")
    if not string.isprintable() and len(value) in (1, 2, 4, 8):  # A number, from tobytes().
        return str(int.from_bytes(value, "little", signed=True))
    return printable(string[:40])
