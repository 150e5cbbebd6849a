"""Describe the files and their features, and print specs that read them.

examples:
  torchrec-io inspect 'data/train-*'
  torchrec-io inspect gs://bucket/data --limit 1000
  torchrec-io inspect ~/tensorflow_datasets/mnist
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..codec import memory
from ..codec.interface import Kind
from ..errors import FeatureError
from ..features.bare import payloads
from ..features.contents import Contents, Range, Shapes, describe_bad
from ..features.explain import Name
from ..features.infer import Census, MixedKindsError, read_all
from ..records.records import Records
from ..storage import compression
from ..storage.files import Source
from ..storage.threads import each_file
from . import data, guess, tfds
from .command import OK, counted, positive, table
from .record import Record, decode

# A larger TFDS folder is only sampled, since its metadata says what it holds.
_LARGE_BYTES, _SAMPLE = 1 << 28, 4


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive, metavar="N", help="read only the first N records")
    data.add_split(parser)


def run(args: Namespace) -> tuple[Any, int]:
    opened, limit = data.open_data(args), args.limit
    folder = tfds.describe(opened, args)
    if folder and folder["features"] and sum(s.size for s in opened.shards) > _LARGE_BYTES:
        limit = limit or _SAMPLE
    blocks = read_all(opened.shards, limit, args.max_record_bytes)
    if opened.spans:
        blocks = (block for _, block in data.read(opened, args, limit or 2**63))
    report = _survey(opened.shards, blocks, limit)
    return report | ({"tfds": folder} if folder else {}), OK


def _survey(shards: list[Source], blocks: Iterator[Records], limit: int | None) -> dict[str, Any]:
    census, bare, count = Census(), Contents(), 0
    first: Record | None = None
    problem: FeatureError | None = None
    for records in blocks:
        if first is None or first.is_bare:
            first = next(decode(records))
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
    if blob := bare.blob():
        note = f"The records are no Examples, but bare {_describe_bytes('', bare, None)}."
        spec = f"features = {blob._source('tio.')}"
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
                "seems": _describe_bytes(name, summary.contents, first)
                if summary.kind is Kind.BYTES
                else None,
            }
        )
        report["bad_images"] += _bad_images((name, is_list), summary.contents)
    specs = [f"    {name!r}: {spec._source('tio.')}," for name, spec in census.features().items()]
    return report | {"spec": "\n".join(["features = {", *specs, "}"])}


def _bad_images(name: Name, contents: Contents) -> list[dict[str, Any]]:
    if not (images := contents.images) or not images.bad:
        return []
    return [
        {
            "feature": name and name[0],
            "count": images.bad,
            "first": [bad._asdict() for bad in images.first_bad],
            "lines": list(describe_bad(name, images)),
        }
    ]


def _bounds(numbers: Range) -> list[int]:
    return [numbers.low or 0, numbers.high or 0]


def _format_range(bounds: list[int]) -> str:
    return " to ".join(f"{n:,}" for n in dict.fromkeys(bounds))


def _format_dims(shapes: Shapes) -> str:
    return "x".join("?" if dim is None else str(dim) for dim in shapes.dims or ()) or "scalar"


def _describe_bytes(name: str, contents: Contents, first: Record | None) -> str:
    sizes = f"{_format_range(_bounds(contents.sizes))} bytes"
    if images := contents.images:
        formats, modes = ("/".join(sorted(set(part))) for part in zip(*images.kinds, strict=True))
        bad = f"; {images.bad:,} bad" if images.bad else ""
        return f"{formats} images, {modes}, {_format_dims(images.shapes)}{bad}"
    if contents.tensors:
        dtypes = "/".join(sorted(contents.tensors))
        return f"serialized tensors, {dtypes}, {_format_dims(contents.tensor_shapes)}"
    if contents.is_text:
        return f"text, {sizes}" if contents.sizes.high else "empty"
    if first and (values := first.get(name).values):
        dims, names = guess.shape(name, first.integers)
        if layout := guess.raw_layout(len(values[0]), dims):
            return f"raw arrays, perhaps {layout[0]} {layout[1]}, by {', '.join(names)}; {sizes}"
    return f"binary, {sizes}"


def lines(report: Any) -> Iterator[str]:
    records = "the first " * (not report["complete"]) + counted(report["records"], "record")
    yield f"{counted(report['shards'], 'shard')}, {records}, {counted(report['bytes'], 'byte')}"
    yield "compression: " + ", ".join(f"{k} ({n})" for k, n in report["compression"].items())
    yield ""
    if folder := report.get("tfds"):
        yield from tfds.split_lines(folder)
        yield ""
    if folder and folder["features"]:
        yield from tfds.feature_lines(folder)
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
