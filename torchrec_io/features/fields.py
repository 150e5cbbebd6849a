"""A nested dict of specs, as a flat list."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ..codec.interface import Key, Kind
from .blob import Blob
from .origin import Origin
from .sequences import FeatureList, VarLen
from .spec import Features, Spec

Path: TypeAlias = tuple[str, ...]


class Field(NamedTuple):
    """One spec, with its place in a sample and its name in the file."""

    path: Path
    """Where its value goes in a sample. Empty, if it is the whole sample."""
    key: str
    """Its name in the file."""
    spec: Spec
    siblings: Mapping[str, tuple[str, ...]] = {}
    """For each name in its shape, the keys that may be meant, the nearest first."""

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def keys(self) -> list[Key]:
        """All that holds its values, with `key` first. An `Origin` has none."""
        spec = self.spec
        options = spec._kind, spec._is_list, spec._prefix, spec._buckets, spec._form
        return [Key(name, *options) for name in spec._keys or (self.key,) if spec._is_stored]

    @property
    def sibling_keys(self) -> list[Key]:
        return [Key(name, Kind.INT64) for names in self.siblings.values() for name in names]


def name_of(path: Path) -> str:
    """Return a path as users write it."""
    return "/".join(map(str, path))


class Schema:
    """The fields of a sample, and what follows from them. It is worked out once, not each batch."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields = fields
        self.paths = [field.path for field in fields]
        self.is_bare = self.paths == [()]
        """Whether a sample is one value, and not a dict."""
        self.names: dict[str, list[int]] = {}
        """Each key of a sample, with the positions of the fields at or below it."""
        for position, path in enumerate([] if self.is_bare else self.paths):
            self.names.setdefault(path[0], []).append(position)
        self.is_dense = all(field.spec._is_dense for field in fields)
        """Whether samples of one shape batch as they would without specs."""
        self.is_stacked = all(
            spec._stacks and not (spec._is_ragged or spec._is_image) for _, _, spec, _ in fields
        )
        """Whether a column that is one array is its own batch."""
        self._has_placeholders = any(field.spec._is_placeholder for field in fields)
        self._is_flat = all(len(path) == 1 for path in self.paths)
        self._signature: str | None = None

    def nest(self, values: Iterable[Any]) -> Any:
        """Return a sample or a batch, given a value for each field."""
        if self._is_flat:
            return dict(zip(self.names, values, strict=True))
        return nest(zip(self.paths, values, strict=True))

    def completed_by(self, given: "Schema | None") -> "Schema":
        """Return the schema with `given`'s specs in place of any placeholders at their paths."""
        if not (self._has_placeholders and given and given.fields):
            return self
        others = dict(zip(given.paths, given.fields, strict=True))
        return Schema([others.get(f.path, f) if f.spec._is_placeholder else f for f in self.fields])

    def matches(self, other: "Schema") -> bool:
        """Whether both have the same specs at the same paths, so that their columns can join."""
        return self is other or self._described() == other._described()

    def _described(self) -> str:
        if self._signature is None:  # Comparing specs one by one would take longer than a batch.
            self._signature = repr([(field.path, field.spec) for field in self.fields])
        return self._signature


def is_optional(field: Field) -> bool:
    """Whether a record may lack the field."""
    spec = field.spec
    return isinstance(spec, VarLen | FeatureList) or getattr(spec, "default", None) is not None


def flatten(features: Features | Spec, prefix: Path = ()) -> list[Field]:
    """Return the fields of nested dicts of specs, depth first."""
    if isinstance(features, Spec):
        return [_bare(features)]
    if not isinstance(features, Mapping):
        raise TypeError(
            f"features must be a dict of specs, one spec, None or bytes, not {features!r}."
        )

    def key_of(name: str) -> str:
        if keys := getattr(features.get(name), "_keys", ()):
            return str(keys[0])
        key = getattr(features.get(name), "key", None)
        return "/".join((*prefix, name)) if key is None else key

    def candidates(name: str) -> tuple[str, ...]:
        """Return the keys that a name may mean. One that a group lacks may be at the top."""
        return (key_of(name), name) if prefix and name not in features else (key_of(name),)

    fields = []
    for name, spec in features.items():
        if not isinstance(name, str):
            raise TypeError(f"A feature's name must be a string, not {name!r}.")
        if isinstance(spec, Mapping):
            fields += flatten(spec, (*prefix, name))
        elif isinstance(spec, Spec):
            siblings = {other: candidates(other) for other in spec._siblings}
            fields.append(Field((*prefix, name), key_of(name), spec, siblings))
        else:
            raise TypeError(
                f'Feature "{name}" is {spec!r}, not a spec such as Fixed(torch.int64), VarLen, '
                "Raw, SerializedTensor, Image or FeatureList."
            )
    return fields


def _bare(spec: Spec) -> Field:
    way_out = f'To read a feature of an Example, pass features={{"name": {spec!r}}}.'
    if not isinstance(spec, Blob | Origin):
        kinds = "Raw, SerializedTensor, Image, Audio or Encoded"
        raise TypeError(f"Only a {kinds} reads a whole record. {way_out}")
    if spec.key is not None or spec._siblings:
        name = spec._siblings[0] if spec.key is None else spec.key
        raise ValueError(f'A record that is one bare value has no feature "{name}". {way_out}')
    return Field((), "", spec)


def nest(items: Iterable[tuple[Path, Any]]) -> Any:
    """Build nested dicts from paths and values. The value of an empty path is returned bare."""
    tree: dict[str, Any] = {}
    for path, value in items:
        if not path:
            return value
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = value
    return tree


def unnest(tree: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each leaf of nested dicts."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from unnest(value, (*prefix, name))
        else:
            yield (*prefix, name), value
