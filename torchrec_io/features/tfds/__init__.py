"""TFDS and RLDS folders, read without tensorflow_datasets."""

import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

from ...records.reader import read_all
from ...records.scanner import MAX_RECORD_BYTES
from ...storage.discovery.patterns import Selection, locate
from ...storage.files import StrPath
from ..audio import Audio
from ..boxes import warn_if_left_behind
from ..explain import entries, near_match, unknown_name_error
from ..fields import Field, flatten, nest
from ..spec import Spec
from . import schema
from .folder import Folder
from .specs import MAX_INFLATED_BYTES, StoredAudio

_FIRST_RECORDS = 8


def open_split(
    directory: StrPath, split: str, select: Sequence[str] | None, options: dict[str, Any]
) -> tuple[Selection, Any, dict[str, list[str]]]:
    """Return a split's records, features and class names. It pops the `options` that it uses."""
    folder = Folder(locate(directory, options.get("storage_options")))
    selection = folder.select(split)
    limit = options.pop("max_inflated_bytes", MAX_INFLATED_BYTES)
    features = options.pop("features", {})
    class_names = {}
    if isinstance(features, Mapping):
        found = schema.read(folder, selection, limit)
        fields = {field.name: field for field in found.fields}
        for field in flatten(features):
            name = field.name
            if name not in fields and field.spec._is_stored:
                _check_name(field, found, selection, options)
            path = fields.get(name, field).path
            fields[name] = field._replace(path=path, spec=_adapted(field, found))
            found.notes.pop(name, None)
        chosen = _selected(list(fields), select)
        names = [name for name in fields if name in chosen or not fields[name].spec._is_stored]
        for name in names:
            if name in found.notes:
                warnings.warn(found.notes[name], stacklevel=3)
        warn_if_left_behind([fields[name] for name in names], found.boxes)
        features = nest((fields[name].path, fields[name].spec) for name in names)
        class_names = read_class_names(folder, found, names)
    return selection, features, class_names


def _adapted(field: Field, found: schema.Description) -> Spec:
    """Return a user's spec, or for an `Audio` where TFDS stored samples, one that reads those."""
    spec, key = field.spec, field.key
    stored = next((each.spec for each in found.fields if each.key == key), None)
    if not (type(spec) is Audio and stored and key in found.sample_rates and key in found.stated):
        return spec
    if spec.sample_rate and not found.sample_rates[key]:
        raise ValueError(
            f"features.json states no sample rate for {key!r}, so it cannot be resampled. Leave "
            "out sample_rate=."
        )
    return StoredAudio(**vars(spec), stored=stored, stored_rate=found.sample_rates[key])


def read_class_names(
    folder: Folder, found: schema.Description, names: Container[str]
) -> dict[str, list[str]]:
    """Return the class names of each of these features that has a labels file."""
    class_names = {}
    for name, file in found.label_files.items():
        if name in names and (labels := folder.lines(file)):
            class_names[name] = labels
            stated, problem = found.stated.get(name), None
            if stated and stated.classes not in (None, 0, len(labels)):
                problem = f"has {len(labels):,} names for {stated.classes:,} classes"
            elif any("\ufffd" in label for label in labels):
                problem = "is not UTF-8"
            if problem:
                warnings.warn(
                    f"{(folder.location / file).name} {problem}, so class_names may be wrong. "
                    "Save it as UTF-8, with one name on each line.",
                    stacklevel=4,
                )
    return class_names


def _check_name(
    field: Field, found: schema.Description, selection: Selection, options: dict[str, Any]
) -> None:
    """Refuse a spec for a key that neither features.json nor the first records have."""
    keys = {each.key for each in found.fields}
    if field.key not in keys:
        limit = options.get("max_record_bytes", MAX_RECORD_BYTES)
        for records in read_all(Selection.whole(selection.shards), _FIRST_RECORDS, limit):
            for payload in map(records.payload, range(len(records))):
                keys.update(name.decode(errors="replace") for name, _ in entries(payload))
    if field.key in keys:
        return
    # A default says that the feature may be absent, and inferred specs may lack a rare one.
    item = getattr(field.spec, "_item", field.spec)
    may_be_absent = getattr(item, "default", None) is not None or not found.stated
    if not may_be_absent or near_match(field.key, keys):
        raise unknown_name_error("features= names no feature:", field.key, sorted(keys))


def _selected(names: list[str], select: Sequence[str] | None) -> set[str]:
    if select is None:
        return set(names)
    chosen = set()
    for group in [select] if isinstance(select, str) else select:
        members = [name for name in names if f"{name}/".startswith(f"{group.rstrip('/')}/")]
        if not members:
            raise unknown_name_error("select= names no feature:", group, names)
        chosen.update(members)
    return chosen
