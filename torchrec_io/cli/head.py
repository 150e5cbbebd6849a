"""Print the first records in readable form.

examples:
  torchrec-io head data/train-00000-of-00010
  torchrec-io head data/ -n 1 --json      # every value; binary ones in base64
  torchrec-io head data/ --at 1742        # from the record that is dataset[1742]
"""

import base64
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from ..errors import place
from ..features.contents import is_readable, kind_of
from . import data
from .command import OK, counted, position, positive
from .data import Feature, Record

_VALUES, _STEPS, _CHARACTERS = 8, 3, 60


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--count", type=positive, default=3, help="records (default: 3)")
    parser.add_argument("--at", type=position, default=0, metavar="N", help="start at record N")


def run(args: Namespace) -> tuple[Any, int]:
    return list(map(_entry, data.open_data(args).records(args))), OK


def _entry(record: Record) -> dict[str, Any]:
    entry: dict[str, Any] = {"file": record.file, "record": record.number, "offset": record.offset}
    if record.is_bare:
        return entry | {"payload": _as_json(record.payload)}
    features = {name: _feature(feature) for name, feature in record.features.items()}
    lists = {name: list(map(_feature, steps)) for name, steps in record.lists.items()}
    return entry | {"features": features, "feature_lists": lists}


def _feature(feature: Feature) -> dict[str, Any]:
    return {
        "kind": feature.kind and str(feature.kind),
        "values": list(map(_as_json, feature.values)),
    }


def _as_json(value: Any) -> Any:
    if not isinstance(value, bytes):
        return value if math.isfinite(value) else str(value)  # JSON has no NaN.
    return value.decode() if is_readable(value) else {"base64": base64.b64encode(value).decode()}


def _short(value: Any) -> str:
    if not isinstance(value, dict | str):
        return f"{value:.7g}" if isinstance(value, float) else str(value)
    content = value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])
    if kind := kind_of(content):
        return f"<{kind}, {counted(len(content), 'byte')}>"
    if isinstance(value, str):
        return repr(value[:_CHARACTERS]) + "..." * (len(value) > _CHARACTERS)
    return f"<{counted(len(content), 'byte')}: {content[:16]!r}{'...' * (len(content) > 16)}>"


def _summary(feature: dict[str, Any]) -> str:
    values = feature["values"]
    shown = ", ".join([*map(_short, values[:_VALUES])] + ["..."] * (len(values) > _VALUES))
    return f"{feature['kind']}[{len(values)}] {shown}".rstrip() if feature["kind"] else "no kind"


def lines(report: Any) -> Iterator[str]:
    for entry in report:
        yield place(entry["file"], entry["record"], entry["offset"])
        if "payload" in entry:
            yield f"  no Example: {_short(entry['payload'])}"
            continue
        for name, feature in entry["features"].items():
            yield f"  {name}: {_summary(feature)}"
        for name, steps in entry["feature_lists"].items():
            yield f"  {name}: {counted(len(steps), 'step')}"
            yield from (f"    {_summary(step)}" for step in steps[:_STEPS])
            yield from ["    ..."] * (len(steps) > _STEPS)
