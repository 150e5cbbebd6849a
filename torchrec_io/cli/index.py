"""Build indexes ahead of time, several shards at once.

examples:
  torchrec-io index data/
  torchrec-io index 's3://bucket/train-*' --directory indexes
  torchrec-io index bridge_dataset --steps
  torchrec-io index documents/ --lengths input_ids
  torchrec-io index data/ --format dali --directory dali-indexes
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from ..records.index.build import build_index
from . import data
from .command import OK


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--directory", help="where they go (default: .torchrec_io beside the data)")
    parser.add_argument(
        "--format", choices=["native", "dali"], default="native", help="dali writes text"
    )
    parser.add_argument(
        "--steps", action="store_true", help="also the step index, for robot episodes read as Steps"
    )
    parser.add_argument(
        "--lengths", action="append", default=[], metavar="NAME", help="also this feature's lengths"
    )


def run(args: Namespace) -> tuple[Any, int]:
    names = "directory", "format", "steps", "lengths", "max_record_bytes", "storage_options"
    files: Any = data.open_data(args).selection
    return {"indexes": build_index(files, **{name: getattr(args, name) for name in names})}, OK


def lines(report: Any) -> Iterator[str]:
    yield from report["indexes"]
