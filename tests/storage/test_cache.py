import errno
import fcntl
import io
import multiprocessing
import os
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from crc32c import crc32c

import torchrec_io as tio
from tests.storage.servers import serve
from tests.support import example, flip, flip_quietly, ids, ints, strings, write
from torchrec_io.records.scanner import Scanner
from torchrec_io.storage.cache import inflated, locks, mirror, quota

pytest.importorskip("aiohttp")
FORK = multiprocessing.get_context("fork")
RANDOM = np.random.default_rng(0)
PAYLOADS = [example(id=ints(n), pad=strings(RANDOM.bytes(10_000))) for n in range(240)]
SIZE = sum(len(payload) + 16 for payload in PAYLOADS)
ORDER = RANDOM.permutation(240).tolist()


@pytest.fixture
def server(tmp_path):
    for folder in "a", "b", "c":
        for n in range(4):
            write(tmp_path / folder / f"part-{n}", PAYLOADS[60 * n : 60 * n + 60])
    with serve(tmp_path) as server:
        yield server


def cached(server, folder="a", features=bytes, kind=tio.TFRecordDataset, **options):
    urls = [f"{server.url}/{folder}/part-{n}" for n in range(4)]
    return kind(urls, features, cache=True, **options)


def epoch(dataset):
    """Check every record, in a shuffled order."""
    for at in range(0, 240, 40):
        assert dataset[ORDER[at : at + 40]] == [PAYLOADS[n] for n in ORDER[at : at + 40]]


def downloaded(server, work):
    before = server.sent
    work()
    return server.sent - before


def held(cache):
    return sum(max(path.stat().st_size, 512 * path.stat().st_blocks) for path in cache.rglob("*"))


def in_children(*functions):
    processes = [FORK.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    return [process.join() or process.exitcode for process in processes]


@pytest.fixture
def indexed(server, tmp_path):
    """So that opening a dataset reads none of the data."""
    tio.build_index(tmp_path / "a")


def test_a_second_epoch_or_run_downloads_nothing(server, engine):
    dataset, stream = cached(server), cached(server, kind=tio.TFRecordStream)
    parsed = cached(server, features={"id": tio.Fixed("int64")})
    assert SIZE <= server.sent < 1.02 * SIZE
    server.sent = 0
    epoch(dataset)
    assert list(stream) == PAYLOADS and ids([parsed[ORDER]]) == ORDER
    assert server.sent == 0


def test_steps_are_cached_too(server, tmp_path):
    frames = [RANDOM.bytes(30_000) for _ in range(30)]
    path = write(tmp_path / "robot", [example({"steps/frame": strings(*frames)})] * 3)
    tio.build_index(path, steps=True)
    features = {"steps/frame": tio.VarLen(bytes)}
    steps = tio.Steps(tio.TFRecordDataset(f"{server.url}/robot", features, cache=True))
    assert list(steps[:]["steps/frame"]) == frames * 3
    assert server.sent < 1.02 * path.stat().st_size
    server.sent = 0
    assert list(steps[:]["steps/frame"]) == frames * 3
    assert server.sent == 0


def test_processes_and_threads_fetch_each_byte_once_between_them(server, indexed):
    server.latency = 0.02
    assert in_children(*[lambda: epoch(cached(server))] * 3) == [0] * 3
    assert SIZE <= server.sent < 1.03 * SIZE


@pytest.mark.parametrize("verify", [True, False])
def test_damage_in_the_cache_is_fetched_again(server, cache, engine, verify):
    dataset = cached(server, features={"pad": tio.Fixed(bytes)}, verify=verify)
    stream, expected = cached(server, kind=tio.TFRecordStream, verify=verify), dataset[:]
    for read, right in (lambda: dataset[:], expected), (lambda: list(stream), PAYLOADS):
        first, second, *_ = cache.glob("*/bytes-*")
        flip(first, 100_000)
        os.truncate(second, second.stat().st_size - 10)
        server.sent = 0
        assert read() == right
        assert 0 < server.sent <= 2 * mirror.PAGE


def test_damage_in_the_store_is_still_an_error(server, tmp_path):
    flip(tmp_path / "a/part-0", 15_000)
    for _ in range(2):
        with pytest.raises(tio.CorruptRecordError, match=r"record 1 .*checksum"):
            cached(server)[1]
    assert len(cached(server, verify=False)[1]) == len(PAYLOADS[1])


def test_a_new_version_replaces_the_old(server, tmp_path, cache):
    cached(server)
    changed = [*PAYLOADS[:30], PAYLOADS[29], *PAYLOADS[31:60]]  # Of the same size and ends.
    write(tmp_path / "a/part-0", changed)
    assert cached(server)[:60] == changed
    assert len(list(cache.glob("*/bytes-*"))) == 4


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_data_larger_than_the_bound_keeps_what_fits(server, cache, monkeypatch, share):
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", str(int(share * SIZE)))
    dataset = cached(server)
    assert in_children(*[lambda: epoch(cached(server))] * 2) == [0] * 2
    epoch(dataset)
    assert held(cache) <= share * SIZE
    one_by_one = downloaded(server, lambda: [dataset[n] for n in ORDER])
    assert one_by_one < (1 - share) * SIZE + 150_000


def test_the_least_recently_used_goes_first(server, cache, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", str(2.2 * SIZE))
    foreign = write(cache / ("0" * 32) / "not ours", [b"kept"])
    os.utime(foreign.parent, (1, 1))
    first, second = cached(server, "a"), cached(server, "b")
    time.sleep(0.02)  # Files' times are coarse.
    epoch(first)
    third = cached(server, "c")
    assert downloaded(server, lambda: epoch(first) or epoch(third)) == 0
    assert held(cache) <= 2.2 * SIZE and foreign.exists()
    # The one that was evicted goes on, and leaves the others in peace.
    assert downloaded(server, lambda: epoch(second)) > 0.7 * SIZE
    assert downloaded(server, lambda: epoch(first) or epoch(third)) == 0


def test_by_default_a_tenth_of_the_disk_stays_free(server, cache, monkeypatch):
    def disk(root):
        used = sum(512 * path.stat().st_blocks for path in root.glob("*/*") if path.exists())
        return 10 * SIZE, int(1.5 * SIZE) - used

    monkeypatch.setattr(quota, "_disk", disk)
    epoch(cached(server))
    assert 0.2 * SIZE < held(cache) < 0.52 * SIZE


def test_a_bound_must_be_a_number(server, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", "lots")
    with pytest.raises(ValueError, match=r"TORCHREC_IO_CACHE_BYTES.*'lots'"):
        cached(server)
    with pytest.raises(ValueError, match="TORCHREC_IO_CACHE chooses"):
        tio.TFRecordStream(f"{server.url}/a/part-0", cache="/scratch")


@pytest.fixture
def compressed(tmp_path):
    return [write(tmp_path / f"z/part-{n}", PAYLOADS[60 * n :][:60], "GZIP") for n in range(4)]


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_bound_covers_inflated_copies(server, compressed, cache, monkeypatch, is_remote):
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", str(0.6 * SIZE))
    with pytest.warns(UserWarning, match="no room.*TFRecordStream"):
        dataset = cached(server, "z") if is_remote else tio.TFRecordDataset(compressed, bytes)
    epoch(dataset)
    assert held(cache) <= 0.6 * SIZE and len(list(cache.glob("*/inflated-*"))) == 2


def test_a_damaged_inflated_copy_is_made_again(compressed, cache):
    dataset = tio.TFRecordDataset(compressed, bytes)
    copies = list(cache.glob("*/inflated-*"))
    assert len(copies) == 4
    for copy in copies:
        flip_quietly(copy, 100_000)
    epoch(dataset)


def test_a_disk_that_fills_up_ends_no_run(server, compressed, cache, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    datasets = cached(server), tio.TFRecordDataset(compressed, bytes)
    shutil.rmtree(cache)
    monkeypatch.setattr(mirror, "_write", full)
    monkeypatch.setattr(inflated.os, "fsync", full)
    epoch(datasets[0])
    with pytest.warns(UserWarning, match="no room"):
        epoch(datasets[1])


def test_a_mirror_that_cannot_be_read_is_downloaded_again(server, monkeypatch):
    class Unreadable(io.FileIO):
        def readinto(self, out):
            raise OSError(errno.EIO, "Input/output error")

    epoch(cached(server))
    monkeypatch.setattr(mirror, "io", SimpleNamespace(FileIO=Unreadable))
    monkeypatch.setattr(mirror, "open", lambda path, *_, **__: Unreadable(path), raising=False)
    stream = cached(server, kind=tio.TFRecordStream, interleave=1)
    before = server.sent
    assert list(stream) == PAYLOADS
    assert server.sent - before >= SIZE


@pytest.mark.parametrize("folder", ["a", "z"])
def test_deleting_the_cache_again_and_again_ends_no_run(server, compressed, cache, folder):
    def delete():
        for _ in range(10):
            shutil.rmtree(cache, ignore_errors=True)
            time.sleep(0.01)

    dataset = cached(server, folder)
    (deleter := threading.Thread(target=delete)).start()
    while deleter.is_alive():
        epoch(dataset)
    epoch(dataset)
    assert downloaded(server, lambda: epoch(dataset)) < SIZE


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks_will_do(server, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    dataset = cached(server)
    assert downloaded(server, lambda: epoch(dataset)) == 0


@pytest.mark.parametrize("writes", range(4))
def test_a_kill_during_any_write_leaves_nothing_trusted(server, indexed, writes):
    def killed():
        write_all, count = mirror._write, iter(range(writes, -1, -1))

        def write_half(file, data, offset):
            is_last = next(count) == 0
            write_all(file, data[: len(data) // 2 - 1] if is_last else data, offset)
            if is_last:
                os.kill(os.getpid(), signal.SIGKILL)

        mirror._write = write_half
        list(cached(server, kind=tio.TFRecordStream))

    assert in_children(killed) == [-signal.SIGKILL]
    assert list(cached(server, kind=tio.TFRecordStream, verify=False)) == PAYLOADS


@pytest.mark.parametrize("span", [None, (0, 10)])
def test_a_lock_dies_with_its_holder_though_its_child_lives(tmp_path, span):
    (path := tmp_path / "lock").touch()
    (ready, say_ready), (done, say_done) = os.pipe(), os.pipe()

    def holder():
        with locks.holding(path, span=span):
            with locks.holding(path, 0.002, span) as is_held:
                assert not is_held
            if os.fork() == 0:
                os.write(say_ready, b".")
                os.read(done, 1)
                os._exit(0)
            os.read(ready, 1)
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            holder()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with locks.holding(path, 1, span) as is_held:
        os.write(say_done, b".")
        assert is_held
    for descriptor in ready, say_ready, done, say_done:
        os.close(descriptor)


def test_the_cached_file_is_as_documented(server, tmp_path, cache):
    content = (tmp_path / "a/part-0").read_bytes()
    tio.TFRecordDataset(f"{server.url}/a/part-0", bytes, cache=True)
    crcs = [crc32c(content[at : at + 16384]) | 1 for at in range(0, len(content), 16384)]
    (file,) = cache.glob("*/bytes-1-*")
    assert file.read_bytes() == np.array(crcs, "<u4").tobytes().ljust(4096, b"\0") + content


@pytest.mark.parametrize("options", [{}, {"format": "dali"}, {"steps": True}], ids=str)
def test_build_index_takes_what_the_cache_has(tmp_path, monkeypatch, options):
    path = write(tmp_path / "robot", [example({"steps/x": ints(1, 2)})] * 3)
    (expected,) = tio.build_index(path, directory=tmp_path / "scanned", **options)
    tio.Steps(tio.TFRecordDataset(path, {"steps/x": tio.VarLen("int64")}))
    monkeypatch.delattr(Scanner, "_scan")
    (found,) = tio.build_index(path, directory=tmp_path / "copied", **options)
    assert (tmp_path / found).read_bytes() == (tmp_path / expected).read_bytes()
