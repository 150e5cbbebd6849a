"""TFDS and RLDS folders, read without tensorflow_datasets."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ...storage.files import StrPath
from ...storage.locate import locate
from ..fields import flatten, nest
from ..origin import Origin
from . import schema
from .folder import Folder
from .specs import MAX_INFLATED_BYTES

_D = TypeVar("_D")


def open_as(
    make: Callable[..., _D],
    directory: StrPath,
    split: str,
    select: Sequence[str] | None,
    options: dict[str, Any],
) -> _D:
    """Do the work of `from_tfds` for either dataset."""
    folder = Folder(locate(directory, options.get("storage_options")))
    selection = folder.select(split)
    limit = options.pop("max_inflated_bytes", MAX_INFLATED_BYTES)
    features = options.pop("features", {})
    class_names = {}
    if isinstance(features, Mapping):
        found = schema.read(folder, selection, limit)
        fields = {"/".join(field.path): field for field in found.fields}
        for field in flatten(features):
            name = "/".join(field.path)
            fields[name] = field._replace(path=fields.get(name, field).path)
            found.notes.pop(name, None)
        chosen = _selected(list(fields), select)
        names = [name for name in fields if name in chosen or isinstance(fields[name].spec, Origin)]
        for name in names:
            if name in found.notes:
                warnings.warn(found.notes[name], stacklevel=3)
        features = nest((fields[name].path, fields[name].spec) for name in names)
        class_names = {
            name: labels
            for name, file in found.label_files.items()
            if name in names and (labels := folder.lines(file))
        }
    dataset: Any = make(selection, features, **options)
    dataset.class_names = class_names
    return dataset  # type: ignore[no-any-return]


def _selected(names: list[str], select: Sequence[str] | None) -> set[str]:
    if select is None:
        return set(names)
    chosen = set()
    for group in [select] if isinstance(select, str) else select:
        members = [name for name in names if f"{name}/".startswith(f"{group.rstrip('/')}/")]
        if not members:
            raise ValueError(f"select= names {group!r}, but the features are: {names}.")
        chosen.update(members)
    return chosen
