"""Describe the files and their features, and print specs that read them.

examples:
  torchrec-io inspect 'data/train-*'
  torchrec-io inspect gs://bucket/data --limit 1000
  torchrec-io inspect ~/tensorflow_datasets/mnist
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..codec import memory
from ..codec.interface import Kind
from ..errors import FeatureError
from ..features import explain
from ..features.boxes import MAX_NORMALIZED, Boxes, Recognise, object_detection_api
from ..features.contents import Contents, Shapes, is_sound
from ..features.decoder import payloads
from ..features.fields import Field, flatten
from ..features.infer import Census, Summary
from ..features.sequences import FeatureList, VarLen
from ..features.spec import Spec
from ..features.stored import MixedKindsError
from ..features.tfds.schema import Stated
from ..records.reader import read_all
from ..records.records import Records
from ..storage import compression
from ..storage.discovery.patterns import locate
from ..storage.files import Source
from ..storage.threads import each_file
from . import data
from .command import OK, counted, positive, table
from .pixels import RawGuesses

# A larger TFDS folder is only sampled, since its metadata says what it holds.
_LARGE_BYTES, _SAMPLE = 1 << 28, 4

_CLASSES = 3
# It allows for a data URI, either alphabet, and missing padding.
_FROM_BASE64 = (
    "lambda text: numpy.array(PIL.Image.open(io.BytesIO("
    "base64.urlsafe_b64decode(text.split(b',')[-1] + b'=='))))"
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive, metavar="N", help="read only the first N records")


def run(args: Namespace) -> tuple[Any, int]:
    opened, limit = data.open_data(args), args.limit
    folder = _describe_folder(opened, args)
    if folder and folder["features"] and sum(s.size for s in opened.shards) > _LARGE_BYTES:
        limit = limit or _SAMPLE
    report = _survey(opened.shards, read_all(opened.selection, limit, args.max_record_bytes), limit)
    return report | ({"tfds": folder} if folder else {}), OK


def _survey(shards: list[Source], blocks: Iterator[Records], limit: int | None) -> dict[str, Any]:
    census, bare, raw, count = Census(), Contents(), RawGuesses(), 0
    problem: FeatureError | None = None
    for records in blocks:
        raw.add(records)
        count += len(records)
        try:
            if problem is None:
                census.add(records)
        except FeatureError as error:
            problem = error
        if not census.records:
            bare.add(payloads(records, memory.empty), records)
    is_remote = any(shard.location.is_remote for shard in shards)
    kinds = each_file(lambda shard: compression.detect(shard.head), shards, is_remote)
    report: dict[str, Any] = {
        "shards": len(shards),
        "records": count,
        "complete": count != limit,
        "bytes": sum(shard.size for shard in shards),
        "compression": Counter(kind or "none" for kind in kinds),
        "record_type": "SequenceExample" if any(k[1] for k in census.summaries) else "Example",
        "features": [],
        "bad_images": [],
    }
    if isinstance(problem, MixedKindsError):
        return report | {"note": str(problem), "spec": "features = None"}
    if (blob := bare.blob()) or _are_sounds(bare):
        note = f"The records are no Examples, but bare {_describe_bytes(bare, None)}."
        spec = f"features = {blob._source('tio.') if blob else 'tio.Audio()'}"
        report["bad_images"] += _bad_images(None, bare)
        return report | {"record_type": "bare", "note": note, "spec": spec}
    if problem:
        note = "The records are something else: no Example or SequenceExample. Read them with "
        note += "features=bytes, and parse them in a transform."
        return report | {"record_type": "other", "note": note, "spec": "features = bytes"}
    for (name, is_list), summary in sorted(census.summaries.items()):
        report["features"].append(
            {
                "name": name,
                "kind": summary.kind and str(summary.kind),
                "values": _bounds(summary.counts),
                "steps": _bounds(summary.steps) if is_list else None,
                "present": summary.present,
                "seems": _describe_bytes(summary.contents, raw.describe(name))
                if summary.kind is Kind.BYTES
                else None,
            }
        )
        report["bad_images"] += _bad_images((name, is_list), summary.contents)
    features = census.features()
    sources = {name: spec._source("tio.") for name, spec in features.items()}
    advice = _suggest_boxes(flatten(features), partial(_fitting_boxes, census))
    for name, (_, summary) in zip(features, sorted(census.summaries.items()), strict=True):
        if _are_sounds(summary.contents):
            sources[name] = _spec_around("tio.Audio()", summary, features[name])
        elif files := summary.contents.media:
            is_base64 = files[0].startswith("base64")
            item = f"tio.Encoded({_FROM_BASE64 if is_base64 else 'decode'})"
            how = "To decode them" if is_base64 else "With your decoder, from bytes to a tensor"
            advice += [f"# {name!r} holds {_plural(files)}. {how}:"]
            advice += [f"#   {_spec_around(item, summary, features[name])}"]
    specs = [f"    {name!r}: {source}," for name, source in sources.items()]
    return report | {"spec": "\n".join(["features = {", *specs, "}", *advice])}


def _are_sounds(contents: Contents) -> bool:
    return any(map(is_sound, contents.media))


def _plural(kinds: list[str]) -> str:
    return ", ".join(f"{kind}s" for kind in kinds)


def _spec_around(item: str, summary: Summary, stored: Spec) -> str:
    """Return the Python that reads a feature with `item` for each value.

    It is text, since making an `Audio` would need its libraries.
    """
    source = item if summary.counts == {1} else f"tio.VarLen({item})"
    key = "" if stored.key is None else f", key={stored.key!r}"
    return f"tio.FeatureList({source}{key})" if stored._is_list else source


def _fitting_boxes(census: Census, key: str, image: str) -> Boxes | None:
    """Return the Object Detection API's boxes as they are stored, if all four lists are floats."""
    if (boxes := object_detection_api(key, image)) is None:
        return None
    lists = [summary for (name, _), summary in census.summaries.items() if name in boxes._keys]
    if [summary.kind for summary in lists] != [Kind.FLOAT] * 4:
        return None
    return replace(boxes, normalized=max(summary.largest for summary in lists) <= MAX_NORMALIZED)


def _suggest_boxes(fields: list[Field], recognise: Recognise) -> list[str]:
    """Return comments with the specs that would have stored boxes follow the image."""
    images = [field for field in fields if field.spec._is_image]
    if not images:
        return []
    # A mask is an image too, so prefer the picture's usual names.
    image = min(images, key=lambda field: field.name not in ("image/encoded", "image"))
    found = {recognise(field.key, image.name): field for field in fields}
    specs = [FeatureList(b) if f.spec._is_list else b for b, f in found.items() if b]
    comments = [f"#   {spec._source('tio.')}" for spec in specs]
    return comments and ["# For boxes that follow the image's crop, resize and flip:", *comments]


def _bad_images(name: explain.Name, contents: Contents) -> list[dict[str, Any]]:
    if not (lines := explain.bad_images(name, contents)):
        return []
    count, keys = contents.bad_images, ("file", "record", "offset", "problem")
    first = [dict(zip(keys, (*at, problem), strict=True)) for at, problem in contents.first_bad]
    return [{"feature": name and name[0], "count": count, "first": first, "lines": lines}]


def _bounds(numbers: set[int]) -> list[int]:
    return [min(numbers, default=0), max(numbers, default=0)]


def _format_range(bounds: list[int]) -> str:
    return " to ".join(f"{n:,}" for n in dict.fromkeys(bounds))


def _format_dims(shapes: Shapes) -> str:
    return "x".join("?" if dim is None else str(dim) for dim in shapes.dims or ()) or "scalar"


def _describe_bytes(contents: Contents, raw: str | None) -> str:
    sizes = f"{_format_range(_bounds(contents.sizes))} bytes"
    if contents.are_images:
        formats, modes = ("/".join(sorted(set(own))) for own in zip(*contents.images, strict=True))
        bad = f"; {contents.bad_images:,} bad" if contents.bad_images else ""
        return f"{formats} images, {modes}, {_format_dims(contents.image_shapes)}{bad}"
    if contents.media:
        bad = f"; {contents.files[None]:,} bad" if contents.files[None] else ""
        return f"{_plural(contents.media)}, {sizes}{bad}"
    if contents.tensors:
        dtypes = "/".join(sorted(contents.tensors))
        return f"serialized tensors, {dtypes}, {_format_dims(contents.tensor_shapes)}"
    if contents.is_text:
        return f"text, {sizes}" if any(contents.sizes) else "empty"
    return f"{raw}; {sizes}" if raw else f"binary, {sizes}"


def lines(report: Any) -> Iterator[str]:
    records = "the first " * (not report["complete"]) + counted(report["records"], "record")
    yield f"{counted(report['shards'], 'shard')}, {records}, {counted(report['bytes'], 'byte')}"
    yield "compression: " + ", ".join(f"{k} ({n})" for k, n in report["compression"].items())
    yield ""
    if folder := report.get("tfds"):
        yield from _split_lines(folder)
        yield ""
    if folder and folder["features"]:
        yield from _feature_lines(folder)
    elif "note" in report:
        yield report["note"]
    else:
        header = (report["record_type"], "kind", "values", "present", "seems to be")
        yield from table([header, *(_row(each, report["records"]) for each in report["features"])])
    for bad in report["bad_images"]:
        yield ""
        yield from bad["lines"]
    yield ""
    yield from folder["code"] if folder else report["spec"].split("\n")


def _row(feature: dict[str, Any], records: int) -> tuple[str, ...]:
    values = _format_range(feature["values"])
    if feature["steps"]:
        values += f" a step, {_format_range(feature['steps'])} steps"
    present = f"{feature['present']:,}/{records:,}"
    return feature["name"], feature["kind"] or "none", values, present, feature["seems"] or ""


def _describe_folder(opened: data.Data, args: Namespace) -> dict[str, Any] | None:
    if len(args.files) > 1 or not opened.folders:
        return None
    folder, missing = opened.folders[0], set(opened.missing)
    found, class_names = opened.describe()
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
        name = field.name
        stated = found.stated.get(name, Stated("as stored", "", (), None))
        features.append({"name": name, **stated._asdict(), "class_names": class_names.get(name)})
    # Prefer a split with no missing shards, and then "train".
    split = min(splits, key=lambda n: (splits[n]["missing"] > 0, n != "train"), default="train")
    advice = _suggest_boxes(found.fields, found.boxes)
    if sounds := ", ".join(f"{key!r}: tio.Audio()" for key in found.sample_rates):
        advice.append(f"# For float32 sound, which can be cropped: features={{{sounds}}}")
    return {
        "folder": folder.location.name,
        "splits": splits,
        "features": features if found.stated else [],
        "code": _code(args, args.split or split, found.fields) + advice,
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


def _split_lines(report: Any) -> Iterator[str]:
    yield f"TFDS folder {report['folder']}"
    rows = [("split", "records", "shards")]
    for name, split in report["splits"].items():
        missing = f" ({split['missing']:,} missing)" if split["missing"] else ""
        rows.append((name, f"{split['records']:,}", f"{split['shards']:,}{missing}"))
    yield from table(rows)


def _feature_lines(report: Any) -> Iterator[str]:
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
