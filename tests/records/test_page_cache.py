"""What is read, and when, depends on the page cache. What is delivered must not."""

import errno
import os

import numpy as np
import pytest
import torch

import torchrec_io as tio
from tests.support import example, flip, framed, ids, ints, strings, write
from torchrec_io import codec
from torchrec_io.codec.framing import Check, FileTable, Ranges
from torchrec_io.records.scanner import Scanner

native = pytest.importorskip("torchrec_io.codec.native").NativeEngine()

FEATURES = {"id": tio.Fixed(torch.int64), "blob": tio.Fixed(bytes)}


def blob(number):
    return bytes([number]) * (40_000 + 1000 * number)


def payloads(numbers):
    return [example(id=ints(n), blob=strings(blob(n))) for n in numbers]


def drop(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def scan(path, offset=0, limit=100, max_bytes=2**40):
    table = FileTable([(str(path), path.stat().st_size, -1)])
    return native.scan_cached(table, offset, limit, max_bytes).tolist()


def checked_ids(batches):
    batches = list(batches)
    assert [value for batch in batches for value in batch["blob"]] == list(map(blob, ids(batches)))
    return ids(batches)


@pytest.fixture
def paths(tmp_path):
    made = [write(tmp_path / f"part-{n}", payloads(range(20 * n, 20 * n + 20))) for n in range(3)]
    if tio.engine() != "native" or not scan(made[0]):
        pytest.skip("this file system does not say what is cached")
    return made


def test_headers_are_followed_up_to_each_bound(paths):
    ends = np.cumsum([len(framed(payload)) for payload in payloads(range(20))]).tolist()
    assert scan(paths[0]) == ends
    assert scan(paths[0], limit=3) == scan(paths[0], max_bytes=ends[1] + 1) == ends[:3]
    assert scan(paths[0], ends[17]) == [ends[18] - ends[17], ends[19] - ends[17]]
    assert scan(paths[0], ends[19]) == scan(paths[0], 5) == scan(paths[0], 2**62) == []
    os.truncate(paths[0], ends[9] - 1)
    assert scan(paths[0]) == ends[:9]
    flip(paths[0], ends[3] + 9)
    assert scan(paths[0]) == ends[:4]


def test_a_stream_holds_no_copy_of_large_records_that_are_cached(paths, monkeypatch):
    taken, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *args: taken.append(take(*args)) or taken[-1])
    found = checked_ids(tio.Loader(tio.TFRecordStream(paths, FEATURES, shuffle=True), 8))
    assert sorted(found) == list(range(60)) and not any(taken)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_order_is_the_same_however_much_is_cached(paths, monkeypatch, shuffle, world_size):
    def run():
        options = {"shuffle": shuffle, "buffer_size": 25, "rank": 0, "world_size": world_size}
        loader = tio.Loader(tio.TFRecordStream(paths, FEATURES, **options), 7, threads=2)
        return [(checked_ids([batch]), loader.state_dict()) for batch in loader]

    cached, scan_cached = run(), native.scan_cached
    for limit in (0, 300_000):

        def partly(table, offset, *bounds, limit=limit):
            ends = scan_cached(table, offset, *bounds)
            return ends[ends + offset < limit]

        monkeypatch.setattr(codec.active(), "scan_cached", partly)
        assert run() == cached


def test_damage_and_change_are_found_in_records_that_were_not_buffered(paths):
    flip(paths[1], 100_000)
    with pytest.raises(tio.CorruptRecordError, match=r"part-1, record 1 .* fails its checksum"):
        list(tio.TFRecordStream(paths, FEATURES, batch_size=4))
    batches = iter(tio.TFRecordStream(paths[0], FEATURES, batch_size=4, shuffle=True))
    next(batches)
    os.truncate(paths[0], 100)
    with pytest.raises(tio.CorruptRecordError, match="part-0 has changed"):
        next(batches)
    with pytest.raises(tio.TFRecordError, match=r"record 11 .* Raise max_record_bytes"):
        list(tio.TFRecordStream(paths[2], FEATURES, max_record_bytes=91_000))


def test_cold_files_give_the_same_batches(paths, few_files):
    files = paths * 4  # More than one call may have open.
    for data in (tio.TFRecordDataset(files, FEATURES), tio.TFRecordStream(files, FEATURES)):
        options = {"shuffle": isinstance(data, tio.TFRecordDataset)}
        warm = checked_ids(tio.Loader(data, 50, **options))
        for path in paths:
            drop(path)
        assert checked_ids(tio.Loader(data, 50, **options)) == warm


def test_a_cold_read_fails_at_a_missing_file_only_after_those_before_it(paths):
    """The cache of remote files relies on that, to fetch only what is missing."""
    sizes = np.array([len(framed(payload)) for payload in payloads(range(20))])
    order = np.arange(20)[::-1]
    files, offsets = np.array([0] * 19 + [1]), (sizes.cumsum() - sizes)[order]
    table = FileTable([(str(paths[0]), -1, -1), (str(paths[0]) + "-missing", -1, -1)])
    out = np.zeros(sizes.sum(), np.uint8)
    drop(paths[0])
    found = native.read(Ranges(table, files, offsets, sizes[order]), Check.PAYLOADS, out)
    assert found == (errno.ENOENT, 19)
    assert out[: -sizes[0]].tobytes() == framed(*payloads(range(19, 0, -1)))
