"""Describe the files and their features, and print specs that read them.

examples:
  torchrec-io inspect 'data/train-*'
  torchrec-io inspect gs://bucket/data --limit 1000
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..codec.interface import Kind
from ..errors import FeatureError
from ..features.infer import Census, Contents, MixedKindsError, Range, read_all
from ..storage import compression
from ..storage.patterns import resolve
from ..storage.threads import each_file
from . import guess, record
from .command import OK, counted, positive


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive, metavar="N", help="read only the first N records")


def run(args: Namespace) -> tuple[Any, int]:
    shards = resolve(args.files, args.storage_options)
    census, count, first = Census(), 0, None
    problem: FeatureError | None = None
    for records in read_all(shards, args.limit, args.max_record_bytes):
        first = first or record.parse(records.payload(0))
        count += len(records)
        try:
            if problem is None:
                census.add(records)
        except FeatureError as error:
            problem = error
    kinds = each_file(lambda s: compression.detect(s.head), shards, shards[0].location.is_remote)
    report: dict[str, Any] = {
        "shards": len(shards),
        "records": count,
        "complete": count != args.limit,
        "bytes": sum(shard.size for shard in shards),
        "compression": Counter(kind or "none" for kind in kinds),
        "record_type": "SequenceExample" if any(k[1] for k in census.summaries) else "Example",
        "features": [],
    }
    if isinstance(problem, MixedKindsError):
        return report | {"note": str(problem), "spec": "features = None"}, OK
    if problem:
        note = "The records are something else: no Example or SequenceExample. Read them with "
        note += "features=bytes, and parse them in a transform."
        return report | {"record_type": "other", "note": note, "spec": "features = bytes"}, OK
    for (name, is_list), summary in sorted(census.summaries.items()):
        report["features"].append(
            {
                "name": name,
                "kind": summary.kind and str(summary.kind),
                "values": _bounds(summary.counts),
                "steps": _bounds(summary.steps) if is_list else None,
                "present": summary.present,
                "seems": _seems(name, summary.contents, first)
                if summary.kind is Kind.BYTES
                else None,
            }
        )
    specs = [f"    {name!r}: {spec._source('tio.')}," for name, spec in census.features().items()]
    return report | {"spec": "\n".join(["features = {", *specs, "}"])}, OK


def _bounds(numbers: Range) -> list[int]:
    return [numbers.low or 0, numbers.high or 0]


def _span(bounds: list[int]) -> str:
    return " to ".join(f"{n:,}" for n in dict.fromkeys(bounds))


def _seems(name: str, contents: Contents, first: record.Record | None) -> str:
    sizes = f"{_span(_bounds(contents.sizes))} bytes"
    shape = "x".join("?" if dim is None else str(dim) for dim in contents.shape or ())
    if contents.images:
        formats, modes = (
            "/".join(sorted(set(part))) for part in zip(*contents.images, strict=True)
        )
        return f"{formats} images, {modes}, {shape}"
    if contents.tensors:
        return f"serialized tensors, {'/'.join(sorted(contents.tensors))}, {shape or 'scalar'}"
    if contents.is_text:
        return f"text, {sizes}" if contents.sizes.high else "empty"
    if first and name in first.features and (values := first.features[name].values):
        names = guess.shape_features(name, first.integers)
        dims = [dim for other in names for dim in first.integers[other]]
        if layout := guess.raw_layout(len(values[0]), dims):
            return f"raw arrays, perhaps {layout[0]} {layout[1]}, by {', '.join(names)}; {sizes}"
    return f"binary, {sizes}"


def lines(report: Any) -> Iterator[str]:
    records = "the first " * (not report["complete"]) + counted(report["records"], "record")
    yield f"{counted(report['shards'], 'shard')}, {records}, {counted(report['bytes'], 'byte')}"
    yield "compression: " + ", ".join(f"{k} ({n})" for k, n in report["compression"].items())
    yield ""
    if "note" in report:
        yield report["note"]
    else:
        table = [(report["record_type"], "kind", "values", "present", "seems to be")]
        for feature in report["features"]:
            values = _span(feature["values"])
            if feature["steps"]:
                values += f" a step, {_span(feature['steps'])} steps"
            present = f"{feature['present']:,}/{report['records']:,}"
            table.append(
                (
                    feature["name"],
                    feature["kind"] or "none",
                    values,
                    present,
                    feature["seems"] or "",
                )
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for row in table:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""
    yield from report["spec"].split("\n")
