"""Check every checksum, and list every damaged place.

examples:
  torchrec-io verify data/
  torchrec-io verify 'data/train-*' --json
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from ..errors import CorruptRecordError, TFRecordError
from ..records.batch import WAY_OUT
from ..records.index.checks import refuse_if_cut
from ..records.scanner import Scanner
from ..storage.files import Source
from ..storage.patterns import resolve
from ..storage.progress import Report, with_progress
from .command import BAD_DATA, OK, counted


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> tuple[Any, int]:
    shards = resolve(args.files, args.storage_options)
    files = with_progress(
        "Verifying", shards, lambda n, report: _verify(shards[n], args.max_record_bytes, report)
    )
    is_sound = not any(file["damage"] for file in files)
    return {"ok": is_sound, "files": files}, OK if is_sound else BAD_DATA


def _verify(shard: Source, limit: int, report: Report) -> dict[str, Any]:
    result: dict[str, Any] = {"file": shard.name, "records": 0, "damage": []}

    def note(error: Exception, record: int, offset: int) -> None:
        message = str(error).removesuffix(WAY_OUT).rstrip()
        result["damage"].append({"record": record, "offset": offset, "message": message})

    number = offset = 0
    try:
        scanner = Scanner(shard, limit)
        while True:
            number, offset = scanner.number, scanner.offset
            try:
                records = scanner.take(4096, 1 << 22)
            except CorruptRecordError as error:
                scanner.recover(error)
                note(error, number, offset)
                continue
            if records is None:
                break
            good, damaged = records.sift()
            for i in damaged:
                note(records.damage(i), *records.table[3:, i].tolist())
            result["records"] += len(good)
            report(records.nbytes)
        refuse_if_cut(shard)
    except (TFRecordError, OSError) as error:  # This file ends here, but the others are checked.
        note(error, number, offset)
    return result


def lines(report: Any) -> Iterator[str]:
    files = report["files"]
    problems = [damage["message"] for file in files for damage in file["damage"]]
    yield from problems
    records = counted(sum(file["records"] for file in files), "sound record")
    damage = counted(len(problems), "damaged place") if problems else "no damage"
    yield f"{counted(len(files), 'file')}, {records}, {damage}."
