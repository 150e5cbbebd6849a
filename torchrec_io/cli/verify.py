"""Check every checksum, and list every damaged place.

examples:
  torchrec-io verify data/
  torchrec-io verify 'data/train-*' --json
  torchrec-io verify data/ --decode      # also finds images that cannot be decoded
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ..errors import CorruptRecordError, TFRecordError
from ..records.batch import WAY_OUT, Records
from ..records.index.checks import refuse_if_cut
from ..records.scanner import Scanner
from ..storage.files import Source
from ..storage.patterns import resolve
from ..storage.progress import Report, with_progress
from .command import BAD_DATA, OK, counted
from .decodable import Decodables


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decode", action="store_true", help="also decode every image and serialized tensor"
    )


def run(args: Namespace) -> tuple[Any, int]:
    shards = resolve(args.files, args.storage_options)
    limit = args.max_record_bytes
    decodables = Decodables(shards, limit) if args.decode else None
    files = with_progress(
        "Verifying", shards, lambda n, report: _verify(shards[n], limit, decodables, report)
    )
    is_sound = not any(file["damage"] for file in files)
    return {"ok": is_sound, "files": files}, OK if is_sound else BAD_DATA


def _verify(
    shard: Source, limit: int, decodables: Decodables | None, report: Report
) -> dict[str, Any]:
    result: dict[str, Any] = {"file": shard.name, "records": 0, "damage": []}
    if decodables:
        result["decoded"] = Counter(images=0, tensors=0)

    def note(error: Exception | str, record: int, offset: int) -> None:
        message = str(error).removesuffix(WAY_OUT).rstrip()
        result["damage"].append({"record": record, "offset": offset, "message": message})

    def decode(records: Records, decodables: Decodables) -> None:
        for i in range(len(records)):
            problems = list(decodables.check(records.payload(i), result["decoded"]))
            result["records"] -= bool(problems)
            for problem in problems:
                note(f"{records.place(i)}: {problem}", *records.table[3:, i].tolist())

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
            if decodables:
                decode(good, decodables)
            report(records.nbytes)
        refuse_if_cut(shard)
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
    yield f"{counted(len(files), 'file')}, {records}, {damage}."
    if "decoded" in files[0]:
        images, tensors = (sum(f["decoded"][kind] for f in files) for kind in ("images", "tensors"))
        yield f"Decoded {counted(images, 'image')} and {counted(tensors, 'serialized tensor')}."
