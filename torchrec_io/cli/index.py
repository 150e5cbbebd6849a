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

from ..records.index.build import index_shards
from ..storage.locate import locate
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
    shards = data.open_data(args).shards
    folder = None if args.directory is None else locate(args.directory, args.storage_options)
    paths = index_shards(
        shards, folder, args.format, args.steps, args.lengths, args.max_record_bytes
    )
    return {"indexes": paths}, OK


def lines(report: Any) -> Iterator[str]:
    yield from report["indexes"]
