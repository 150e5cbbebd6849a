"""Check every checksum and, in a TFDS folder, every count. List every damaged place.

examples:
  torchrec-io verify data/
  torchrec-io verify 'data/train-*' --json
  torchrec-io verify data/ --decode      # also finds images and sounds that cannot be decoded
"""

from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from ..errors import CorruptRecordError, TFRecordError, warn
from ..features import contents, explain
from ..features.audio import Audio
from ..features.blob import Blob
from ..features.explain import Name
from ..features.image import Image
from ..features.tensor import SerializedTensor
from ..records.index.format import raise_if_truncated
from ..records.records import Records, without_advice
from ..records.scanner import Scanner, first_records
from ..storage.files import Source
from ..storage.progress import Report, with_progress
from . import data
from .command import BAD_DATA, OK, counted
from .data import Record, decode

_SPECS: dict[str, Callable[[], Blob]] = {
    "images": Image,
    "sounds": Audio,
    "tensors": SerializedTensor,
}
_PROBE_FILES, _PROBE_RECORDS, _PROBE_BYTES = 8, 64, 1 << 24


class DecodeChecker:
    """Decodes the features that hold images, sounds or tensors in a few shards' first records."""

    def __init__(self, shards: list[Source], max_record_bytes: int) -> None:
        votes: defaultdict[Name, Counter[str | None]] = defaultdict(Counter)
        for shard in shards[:: -(-len(shards) // _PROBE_FILES)]:
            first = islice(first_records([shard], _PROBE_BYTES, max_record_bytes), _PROBE_RECORDS)
            for record in chain.from_iterable(map(decode, first)):
                for name, values in _bytes_values(record).items():
                    votes[name].update(map(_kind_of, filter(None, values[:_PROBE_RECORDS])))
        self._kinds = {name: _majority(counts) for name, counts in votes.items()}
        self._spec = cache(lambda kind: _SPECS[kind]())  # Only sounds need the audio extra.

    def check(self, record: Record, decoded: Counter[str]) -> Iterator[str]:
        """Yield a message for each undecodable value, and count the others in `decoded`."""
        found = _bytes_values(record)
        if self._kinds.get(None) and not found:  # An empty record parses as an Example.
            found = {None: [record.payload]}
        for name, values in found.items():
            for number, value in enumerate(values):
                # An image is decoded wherever it turns up.
                kind = self._kinds.get(name) or ("images" if contents.image_header(value) else None)
                if kind is None:
                    continue
                if problem := contents.fault(self._spec(kind), value):
                    which = f"at value {number} " if len(values) > 1 else ""
                    yield explain.about(name, which + problem)
                else:
                    decoded[kind] += 1


def _bytes_values(record: Record) -> dict[Name, Sequence[bytes]]:
    if record.is_bare:
        return {None: [record.payload]}
    found = {(name, False): feature.blobs for name, feature in record.features.items()}
    for name, steps in record.lists.items():
        found[name, True] = [value for step in steps for value in step.blobs]
    return dict(sorted(found.items()))


def _kind_of(value: bytes) -> str | None:
    """Return the key in `_SPECS` of what a value holds."""
    if contents.image_header(value):
        return "images"
    if contents.is_sound(contents.kind_of(value)):
        return "sounds"
    return "tensors" if contents.tensor_header(value) else None


def _majority(votes: Counter[str | None]) -> str | None:
    return next((kind for kind in _SPECS if votes[kind] >= votes.total() / 2 > 0), None)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decode", action="store_true", help="also decode every image, sound and serialized tensor"
    )


def run(args: Namespace) -> tuple[Any, int]:
    opened, limit = data.open_data(args, is_quiet=True), args.max_record_bytes
    shards = opened.shards
    checker = DecodeChecker(shards, limit) if args.decode and shards else None
    files = with_progress("Verifying", shards, partial(_verify, opened, limit, checker))
    gone = {name: f"{name} is missing, but dataset_info.json lists it." for name in opened.missing}
    for name, problem in (gone | opened.broken).items():
        damage = [{"record": 0, "offset": 0, "message": problem}]
        files.append({"file": name, "records": 0, "damage": damage, "unread": True})
    for shard in shards:
        if opened.counts and len(args.files) == 1 and shard.name not in opened.counts:
            warn(f"{shard.name} is in no split of dataset_info.json.")
    is_sound = not any(file["damage"] for file in files)
    return {"ok": is_sound, "files": files}, OK if is_sound else BAD_DATA


def _verify(
    opened: data.Data, limit: int, checker: DecodeChecker | None, index: int, report: Report
) -> dict[str, Any]:
    shard = opened.shards[index]
    result: dict[str, Any] = {"file": shard.name, "records": 0, "damage": []}
    if checker:
        result["decoded"] = Counter(images=0, tensors=0)

    def note(error: Exception | str, record: int, offset: int) -> None:
        message = without_advice(error)
        result["damage"].append({"record": record, "offset": offset, "message": message})

    def check(records: Records) -> None:
        good, damaged = records.sift()
        for i in damaged:
            note(records.damage(i), int(records.numbers[i]), int(records.offsets[i]))
        result["records"] += len(good)
        if checker:
            for record in decode(good):
                problems = list(checker.check(record, result["decoded"]))
                result["records"] -= bool(problems)
                for problem in problems:
                    note(f"{record.place}: {problem}", record.number, record.offset)

    number = offset = 0
    try:
        scanner = Scanner(shard, limit)
        for found in scanner.walk(lambda _: scanner.take(4096, 1 << 22), allow_damage=True):
            if isinstance(found, CorruptRecordError):
                note(found, number, offset)
            else:
                check(found)
            report(scanner.offset - offset)
            number, offset = scanner.number, scanner.offset
        raise_if_truncated(shard)
        if (expected := opened.counts.get(shard.name, number)) != number:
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
        images, sounds, tensors = (sum(f["decoded"].get(k, 0) for f in read) for k in _SPECS)
        found = counted(images, "image") + f", {counted(sounds, 'sound')}" * bool(sounds)
        yield f"Decoded {found} and {counted(tensors, 'serialized tensor')}."
