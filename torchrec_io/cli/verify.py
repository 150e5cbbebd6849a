"""Check every checksum and, in a TFDS folder, every count. List every damaged place.

examples:
  torchrec-io verify data/
  torchrec-io verify 'data/train-*' --json
  torchrec-io verify data/ --decode      # also finds images that cannot be decoded
"""

import warnings
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ..errors import CorruptRecordError, TFRecordError
from ..records.index.checks import raise_if_truncated
from ..records.records import without_advice
from ..records.scanner import Scanner
from ..storage.files import Source
from ..storage.progress import Report, with_progress
from . import data
from .command import BAD_DATA, OK, counted
from .decodable import DecodeChecker
from .record import decode


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decode", action="store_true", help="also decode every image and serialized tensor"
    )
    data.add_split(parser)


def run(args: Namespace) -> tuple[Any, int]:
    opened, limit = data.open_data(args, warn=False), args.max_record_bytes
    shards = opened.shards
    checker = DecodeChecker(shards, limit) if args.decode and shards else None

    def verify(n: int, report: Report) -> dict[str, Any]:
        return _verify(shards[n], opened.counts.get(shards[n].name), limit, checker, report)

    files = with_progress("Verifying", shards, verify)
    for name in opened.missing:
        problem = f"{name} is missing, but dataset_info.json lists it."
        files.append(_unread(name, problem))
    for name, error in opened.broken.items():
        files.append(_unread(name, str(error)))
    for shard in shards:
        if opened.counts and len(args.files) == 1 and shard.name not in opened.counts:
            warnings.warn(f"{shard.name} is in no split of dataset_info.json.", stacklevel=1)
    is_sound = not any(file["damage"] for file in files)
    return {"ok": is_sound, "files": files}, OK if is_sound else BAD_DATA


def _unread(name: str, message: str) -> dict[str, Any]:
    damage = [{"record": 0, "offset": 0, "message": message}]
    return {"file": name, "records": 0, "damage": damage, "unread": True}


def _verify(
    shard: Source, expected: int | None, limit: int, checker: DecodeChecker | None, report: Report
) -> dict[str, Any]:
    result: dict[str, Any] = {"file": shard.name, "records": 0, "damage": []}
    if checker:
        result["decoded"] = Counter(images=0, tensors=0)

    def note(error: Exception | str, record: int, offset: int) -> None:
        message = without_advice(error)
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
                note(records.damage(i), int(records.numbers[i]), int(records.offsets[i]))
            result["records"] += len(good)
            if checker:
                for record in decode(good, errors="replace"):
                    problems = list(checker.check(record, result["decoded"]))
                    result["records"] -= bool(problems)
                    for problem in problems:
                        note(f"{record.place}: {problem}", record.number, record.offset)
            report(records.nbytes)
        raise_if_truncated(shard)
        if expected not in (None, number):
            has = f"{shard.name} has {counted(number, 'record')}"
            note(f"{has}, but dataset_info.json says {expected:,}.", number, offset)
    except (TFRecordError, OSError) as error:  # This file ends here, but the others are checked.
        note(error, number, offset)
    result["damage"].sort(key=itemgetter("record"))
    return result


def lines(report: Any) -> Iterator[str]:
    files = report["files"]
    problems = [damage["message"] for file in files for damage in file["damage"]]
    yield from problems
    records = counted(sum(file["records"] for file in files), "sound record")
    damage = counted(len(problems), "damaged place") if problems else "no damage"
    read = [file for file in files if "unread" not in file]
    yield f"{counted(len(read), 'file')}, {records}, {damage}."
    if read and "decoded" in read[0]:
        images, tensors = (sum(f["decoded"][kind] for f in read) for kind in ("images", "tensors"))
        yield f"Decoded {counted(images, 'image')} and {counted(tensors, 'serialized tensor')}."
