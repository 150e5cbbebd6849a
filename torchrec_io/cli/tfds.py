"""The part of `inspect`'s report that describes a TFDS folder."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..features.fields import Field
from ..features.sequences import VarLen
from ..features.tfds.schema import Stated
from ..storage.locate import locate
from .command import counted, table
from .data import Data

_CLASSES = 3


def describe(data: Data, args: Namespace) -> dict[str, Any] | None:
    if len(args.files) > 1 or not data.folders:
        return None
    folder, missing = data.folders[0], set(data.missing)
    found, class_names = data.describe()
    splits = {}
    for name in folder.splits:
        shards = folder.shards(name)
        splits[name] = {
            "records": sum(count for _, count in shards),
            "shards": len(shards),
            "missing": sum(location.name in missing for location, _ in shards),
        }
    features = []
    for field in found.fields:
        name = "/".join(field.path)
        stated = found.stated.get(name, Stated("as stored", "", (), None))
        features.append({"name": name, **stated._asdict(), "class_names": class_names.get(name)})
    # Prefer a split with no missing shards, and then "train".
    split = min(splits, key=lambda n: (splits[n]["missing"] > 0, n != "train"), default="train")
    return {
        "folder": folder.location.name,
        "splits": splits,
        "features": features if found.stated else [],
        "code": _code(args, args.split or split, found.fields),
    }


def _code(args: Namespace, split: str, fields: list[Field]) -> list[str]:
    """Return the lines of Python that open the folder."""
    # The options and the URL as it was given may hold secrets.
    options = ", storage_options=..." if args.storage_options else ""
    place = locate(args.files[0], args.storage_options).name
    call = f"tio.TFRecordDataset.from_tfds({place!r}, {split!r}{options})"
    per_step = [field for field in fields if field.path[0] == "steps" and len(field.path) > 1]
    plain = [field.key for field in per_step if isinstance(field.spec, VarLen)]
    if not plain:
        return [f"dataset = {call}"]
    if len(plain) < len(per_step):
        others = [field.path[0] for field in fields if field not in per_step]
        call = f"{call[:-1]}, select={[*dict.fromkeys(others), *plain]!r})"
    return [f"episodes = {call}", "steps = tio.Steps(episodes)"]


def split_lines(report: Any) -> Iterator[str]:
    yield f"TFDS folder {report['folder']}"
    rows = [("split", "records", "shards")]
    for name, split in report["splits"].items():
        missing = f" ({split['missing']:,} missing)" if split["missing"] else ""
        rows.append((name, f"{split['records']:,}", f"{split['shards']:,}{missing}"))
    yield from table(rows)


def feature_lines(report: Any) -> Iterator[str]:
    rows = [("feature", "dtype", "shape", "type")]
    for feature in report["features"]:
        kind, names = feature["type"], feature["class_names"] or []
        if count := feature["classes"] or len(names):
            kind += f", {counted(count, 'name') if names else f'{count:,} classes'}"
        if names:
            kind += ": " + ", ".join(names[:_CLASSES] + ["..."] * (len(names) > _CLASSES))
        shape = str(feature["shape"]) if feature["dtype"] else ""
        rows.append((feature["name"], feature["dtype"], shape, kind))
    yield from table(rows)
