import errno
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import struct
import tempfile
from types import SimpleNamespace

import pytest
from crc32c import crc32c

import torchrec_io as tio
from tests.support import COMPRESS, ID, flip, framed, ids, masked_crc, numbered, write
from torchrec_io.records import reader
from torchrec_io.records.index import find as index
from torchrec_io.records.scanner import Scanner
from torchrec_io.storage import compression
from torchrec_io.storage.cache import restore

PAYLOADS = [b"a" * n for n in (3, 50, 0, 7, 900)]
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data" / "train", PAYLOADS)


@pytest.fixture
def forbid_scans(monkeypatch):
    return lambda: monkeypatch.delattr(Scanner, "skip")


def read(files, **options):
    return tio.TFRecordDataset(files, bytes, **options)[:]


def test_reading_writes_only_to_the_cache_and_only_once(path, forbid_scans):
    path.parent.chmod(0o555)
    assert read(path) == PAYLOADS
    assert os.listdir(path.parent) == ["train"]
    forbid_scans()
    assert read(path) == PAYLOADS


@pytest.mark.parametrize("kind", COMPRESS)
def test_a_prebuilt_index_travels_with_a_copy(tmp_path, kind, forbid_scans):
    write(tmp_path / "here" / "train", PAYLOADS, kind)
    (built,) = tio.build_index(tmp_path / "here")
    assert built == str(tmp_path / "here/.torchrec_io/train.index")
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    forbid_scans()
    assert read(tmp_path / "there") == PAYLOADS


def test_an_index_folder_serves_shards_of_the_same_name(tmp_path, forbid_scans):
    paths = [write(tmp_path / name / "part", [name.encode()] * len(name)) for name in ("x", "yy")]
    tio.build_index(paths, directory=tmp_path / "indexes")
    forbid_scans()
    assert read(paths, index=tmp_path / "indexes") == [b"x", b"yy", b"yy"]


def test_the_index_and_the_pickle_are_small(tmp_path):
    path = write(tmp_path / "train", [b""] * 50_000)
    assert os.path.getsize(*tio.build_index(path)) < 8 * 50_000 + 100
    assert len(pickle.dumps(tio.TFRecordDataset(path, bytes))) < 4000


@pytest.mark.filterwarnings("ignore:The index")
@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.parametrize("kind", COMPRESS)
@pytest.mark.parametrize("new", [PAYLOADS[::-1], PAYLOADS * 2, [b"other"]])
def test_a_stale_index_is_rebuilt_even_if_the_time_is_the_same(path, prebuilt, kind, new):
    before = write(path, PAYLOADS, kind).stat()
    (tio.build_index if prebuilt else read)(path)
    write(path, new, kind)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path) == new


def test_a_prebuilt_index_is_stale_if_only_the_middle_moved(path):
    ends = [b"e" * 5000]
    tio.build_index(write(path, ends + [b"a" * 900, b"b"] * 20 + ends))
    write(path, new := ends + [b"b", b"a" * 900] * 20 + ends)
    os.utime(path, (1, 1))
    with pytest.warns(UserWarning, match="out of date"):
        assert read(path) == new


def test_any_damage_to_an_index_is_noticed(path, cache):
    read(path)
    (file,) = cache.glob("*/index")
    original = file.read_bytes()
    for position in range(len(original)):
        flip(file, position)
        assert read(path) == PAYLOADS
        assert file.read_bytes() == original
        file.write_bytes(original[:position])
        assert read(path) == PAYLOADS


def test_an_index_with_an_impossible_size_is_not_used(path, cache):
    read(path)
    (file,) = cache.glob("*/index")
    content = bytearray(file.read_bytes())
    content[31] = 0x80
    content[60:64] = crc32c(content[:60]).to_bytes(4, "little")
    file.write_bytes(content)
    assert read(path) == PAYLOADS


def test_an_index_too_large_to_checksum_still_gives_no_wrong_record(path, cache, monkeypatch):
    read(path)
    monkeypatch.setattr(index, "_CHECKSUM_BUDGET", 0)
    (file,) = cache.glob("*/index")
    for position in range(1, 8 * len(PAYLOADS)):
        flip(file, -position, 0x10)
        with pytest.raises(tio.CorruptRecordError, match="index"):
            read(path, verify=False)
        flip(file, -position, 0x10)


@pytest.mark.parametrize("kept", [0, 2])
def test_a_prebuilt_index_reveals_a_cut_between_records(path, kept):
    tio.build_index(path)
    write(path, PAYLOADS[:kept])
    with pytest.raises(tio.CorruptRecordError, match=f"record {kept} .* has 5 records"):
        read(path)
    with pytest.raises(tio.CorruptRecordError, match="has 5 records"):
        list(tio.TFRecordStream(path, bytes))
    tio.build_index(path)
    assert len(tio.TFRecordDataset(path)) == kept


TEXT = "0 19\n19 66\n85 16\n101 23\n124 916\n"


def test_text_indexes_are_exported_as_dali_reads_them(path, tmp_path):
    (exported,) = tio.build_index(path, directory=tmp_path / "dali", format="dali")
    assert (tmp_path / "dali/train.idx").read_text() == TEXT
    assert read(path, index=[exported]) == read(path, index=tmp_path / "dali") == PAYLOADS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n\n"])
def test_text_indexes_are_read_however_they_were_saved(path, encoding, newline, forbid_scans):
    (text := path.with_suffix(".idx")).write_bytes(TEXT.replace("\n", newline).encode(encoding))
    forbid_scans()
    assert read(path, index=[text]) == PAYLOADS


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("0 19\n19 66\n", "covers 85 bytes"),
        (TEXT + "1040 16\n", "covers 1,056 bytes"),
        ("0 20\n20 1020\n", "not where it says"),
        ("0 19\n85 16\n", "line 2: the record starts"),
        ("offset size\n", "line 1: expected"),
        ("0 3\n", "less than"),
    ],
)
def test_a_text_index_that_does_not_fit_is_an_error(path, content, problem):
    (text := path.with_suffix(".idx")).write_text(content)
    with pytest.raises(tio.CorruptRecordError, match=problem):
        read(path, index=[text])


def test_index_must_name_one_existing_file_a_shard(path):
    with pytest.raises(ValueError, match="2 files for 1 shards"):
        read(path, index=[path, path])
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read(path, index=path.parent / "nowhere")


def test_racing_ranks_scan_each_shard_once(tmp_path, monkeypatch):
    paths, log, scan = numbered(tmp_path / "data", [200] * 6), tmp_path / "log", index.scan
    barrier = FORK.Barrier(4)

    def logged(shard, *arguments):
        with log.open("a") as file:
            print(shard.name, file=file)
        return scan(shard, *arguments)

    def rank():
        barrier.wait()
        assert ids([tio.TFRecordDataset(paths, ID)[:]]) == list(range(1200))

    monkeypatch.setattr(index, "scan", logged)
    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for method in ("start", "join"):
        for process in ranks:
            getattr(process, method)()
    assert [process.exitcode for process in ranks] == [0] * 4
    assert sorted(log.read_text().split()) == list(map(str, paths))


def in_child(function):
    process = FORK.Process(target=function)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("survivals", [0, 1], ids=["indexing", "inflating"])
def test_a_killed_builder_leaves_nothing_trusted_and_no_lock(path, cache, survivals):
    write(path, PAYLOADS, "GZIP")

    def die_before_renaming():
        calls = [lambda *_: os.kill(os.getpid(), signal.SIGKILL)] + [os.replace] * survivals
        os.replace = lambda *arguments: calls.pop()(*arguments)
        read(path)

    assert in_child(die_before_renaming) == -signal.SIGKILL
    assert list(cache.glob("*/*.partial"))
    assert read(path) == PAYLOADS
    assert not list(cache.glob("*/*.partial"))


@pytest.mark.parametrize(("room", "advice"), [(60, "TORCHREC_IO_CACHE"), (500, "TFRecordStream")])
def test_a_full_disk_says_what_to_do_and_leaves_nothing(path, cache, room, advice):
    write(path, PAYLOADS, "GZIP")

    def run_out_of_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match=advice):
            read(path)

    assert in_child(run_out_of_room) == 0
    assert not list(cache.glob("*/*.partial"))
    assert read(path) == PAYLOADS


def test_room_is_checked_before_inflating(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(used=0, free=1000))
    with pytest.raises(OSError, match=r"1,040 bytes.*TFRecordStream") as caught:
        read(write(path, PAYLOADS, "GZIP"))
    assert caught.value.errno == errno.ENOSPC


def test_a_compressed_shard_is_inflated_once(path, monkeypatch):
    read(write(path, PAYLOADS, "ZLIB"))
    monkeypatch.delattr(compression, "inflate")
    assert read(path) == PAYLOADS


def test_an_unwritable_cache_still_lets_the_data_be_read(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE", str(path / "below a file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.warns(UserWarning, match="not writable"):
        assert read(write(path, PAYLOADS, "GZIP")) == PAYLOADS


@pytest.mark.parametrize("kind", [None, "GZIP"])
def test_clearing_the_cache_during_a_run_is_harmless(path, cache, engine, kind):
    dataset = tio.TFRecordDataset(write(path, PAYLOADS, kind), bytes)
    for each in (dataset, pickle.loads(pickle.dumps(dataset))):
        shutil.rmtree(cache, ignore_errors=True)
        assert each[:] == PAYLOADS


@pytest.mark.parametrize("kind", [None, "GZIP"])
@pytest.mark.parametrize("sizes", [[3], [10]], ids=["shortened", "replaced"])
def test_a_shard_that_changes_during_a_run_is_an_error(tmp_path, engine, kind, sizes):
    (path,) = numbered(tmp_path, [10], kind)
    os.utime(path, (1, 1))
    dataset, stream = tio.TFRecordDataset(path, ID), tio.TFRecordStream(path, ID, on_error="skip")
    os.replace(*numbered(tmp_path / "new", sizes, kind), path)
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        dataset[0]
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        list(stream)


@pytest.mark.parametrize("indices", [[5], [9, 2, 4], [0, 299, 0], [650, 1, 300, 299], [3, 299]])
def test_offsets_are_the_same_from_disk_as_from_memory(tmp_path, engine, monkeypatch, indices):
    monkeypatch.setattr(reader, "_MAX_RESIDENT_BYTES", 0)
    assert ids([tio.TFRecordDataset(numbered(tmp_path, [300, 0, 400]), ID)[indices]]) == indices


def test_offsets_past_4_gib_work(tmp_path, engine):
    length = struct.pack("<Q", 2**31 - 16)
    with (path := tmp_path / "sparse").open("wb") as file:
        for start in (0, 2**31, 2**32):
            file.seek(start)
            file.write(length + masked_crc(length))
        file.seek(3 * 2**31)
        file.write(framed(b"far", b"away"))
    assert tio.TFRecordDataset(path, bytes)[[4, 3]] == [b"away", b"far"]
    assert list(tio.TFRecordStream(path, bytes, rank=4, world_size=5)) == [b"away"]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_a_cleared_fallback_cache_comes_back_private(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    restore(entry := tmp_path / f"torchrec_io-{os.getuid()}" / "entry")
    assert entry.is_dir()
    assert entry.parent.stat().st_mode & 0o777 == 0o700
