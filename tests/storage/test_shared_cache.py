"""Jobs and nodes that share a cache or an index, and are killed, suspended or short of room."""

import errno
import os
import shutil
import tempfile
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import torchrec_io as tio
from tests.data.steps.episodes import FEATURES, shards
from tests.storage.servers import serve
from tests.support import write
from torchrec_io.storage.cache import digest, locks, partial_path
from torchrec_io.storage.files import Source

pytestmark = pytest.mark.filterwarnings("error")
RECORD = bytes(100_000 - 16)


def packed(path, records):
    """Write a shard that inflates to 100,000 bytes a record."""
    return write(path, [RECORD] * records, "GZIP")


def count(files, **options):
    return len(tio.TFRecordDataset(files, bytes, **options)[:])


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def copies(cache):
    return sorted(path.stat().st_size // 100_000 for path in cache.glob("*/inflated-*"))


@pytest.fixture
def set_disk(cache, monkeypatch):
    """Put the cache on a disk that has `size` bytes for it, and `taken` more that others fill."""

    def set_disk(size, taken=0):
        def usage(path):
            used = sum(512 * file.stat().st_blocks for file in cache.glob("*/*"))
            return SimpleNamespace(used=taken + used, free=size - used)

        monkeypatch.setattr(shutil, "disk_usage", usage)
        (cache / ".torchrec_io-room").unlink()  # It holds the real disk's free space.

    return set_disk


@pytest.mark.parametrize("leftover", ["partial", "another host's partial", "outdated"])
def test_what_a_copy_replaces_counts_as_room_for_it(tmp_path, cache, set_disk, leftover):
    count(path := packed(tmp_path / "data", 10))
    (copy,) = cache.glob("*/inflated-*")
    names = {
        "partial": partial_path(copy.parent).name,
        "another host's partial": ".00000000-0000000000000000.partial",
        "outdated": "inflated-1-00000000",
    }
    left = copy.rename(copy.with_name(names[leftover]))
    age(left, 0 if leftover == "partial" else 120)
    set_disk(1_500_000)
    assert count(path) == 10
    assert copies(cache) == [10] and not left.exists()


def test_another_shards_unfinished_copy_is_no_room(tmp_path, cache, set_disk):
    count(packed(tmp_path / "other", 10))
    (copy,) = cache.glob("*/inflated-*")
    copy.rename(partial_path(copy.parent))
    set_disk(1_500_000)
    with pytest.raises(OSError, match="no room"):
        count(packed(tmp_path / "data", 10))


def test_a_copy_that_cannot_fit_the_limit_evicts_nothing(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", "650e3")
    count(packed(tmp_path / "old", 2))
    age(next(cache.glob("*/index")).parent, 100)
    count(packed(tmp_path / "new", 3))
    with pytest.warns(UserWarning, match="no room"):
        count(packed(tmp_path / "huge", 7))
    assert copies(cache) == [2, 3]
    count(packed(tmp_path / "small", 1)), count(packed(tmp_path / "last", 1))
    assert copies(cache) == [1, 1, 3]


def test_a_disk_that_others_have_filled_evicts_only_what_is_needed(tmp_path, cache, set_disk):
    for records in 2, 3:
        count(packed(tmp_path / f"old-{records}", records))
    for copy in cache.glob("*/inflated-*"):
        age(copy.parent, 10**6 - copy.stat().st_size)  # Days ago, the smaller one first.
    set_disk(700_000, taken=10**9)  # No eviction can free a tenth of it.
    count(packed(tmp_path / "fits", 1))
    assert copies(cache) == [1, 2, 3]
    count(packed(tmp_path / "needs room", 1))
    assert copies(cache) == [1, 1, 3]


@pytest.mark.parametrize("kind", ["dataset", "stream", "steps", "steps of indexed data"])
def test_an_index_stays_while_a_job_reads_from_it(tmp_path, cache, monkeypatch, kind):
    paths = shards(tmp_path / "data", [3, 3], per_shard=2)
    if kind == "steps of indexed data":
        tio.build_index(paths)
    data = tio.TFRecordDataset(paths, FEATURES)
    if kind == "stream":
        data = tio.TFRecordStream(paths, FEATURES, rank=1, world_size=2)
    elif kind != "dataset":
        data = tio.Steps(data)
    next(iter(data))
    held, later = set(cache.glob("*/[is]*")), time.time() + 25 * 3600
    for index in held:
        age(index.parent, 26 * 3600)
    count(idle := write(tmp_path / "idle", [b""]))
    age(cache / digest(str(idle)), 25 * 3600)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        next(iter(data))
    # One more index and its folder leave the cache a single block over its limit.
    monkeypatch.setenv("TORCHREC_IO_CACHE_BYTES", str(4096 * (len(held) + 7)))
    count(write(tmp_path / "new", [b""]))
    assert held <= set(cache.glob("*/*")) and not (cache / digest(str(idle)) / "index").exists()


def test_batches_do_not_each_mark_the_index(tmp_path, monkeypatch):
    dataset, marked = tio.TFRecordDataset(write(tmp_path / "data", [b""]), bytes), []
    monkeypatch.setattr(os, "utime", marked.append)
    for _ in range(3):
        dataset[0]
        time.sleep(0.003)
    assert len(marked) == 1


@pytest.mark.parametrize("kind", [None, "GZIP"])
def test_a_cache_that_cannot_be_entered_gives_way(tmp_path, cache, monkeypatch, kind):
    def refusing(call):  # Permissions would not bind root.
        def refuse(path, *arguments, **options):
            if str(path).startswith(str(cache)):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(path, *arguments, **options)

        return refuse

    paths = shards(tmp_path / "data", [2, 3], kind)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in "stat", "mkdir", "open", "scandir":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.warns(UserWarning, match="Permission denied"):
        assert len(tio.Steps(tio.TFRecordDataset(paths, FEATURES))[:]["steps"]["action"]) == 5


def test_a_long_wait_names_the_shard_and_the_lock_and_goes_on(tmp_path, cache, monkeypatch):
    count(path := packed(tmp_path / "data", 1))
    (copy,) = cache.glob("*/inflated-*")
    copy.unlink()
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0.01)
    messages, is_locked, has_warned = [], threading.Event(), threading.Event()

    def hold():
        with locks.holding(copy.with_name("lock")):
            is_locked.set()
            has_warned.wait(10)

    (holder := threading.Thread(target=hold)).start()
    is_locked.wait()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_: messages.append(str(text)) or has_warned.set()
        assert count(path) == 1
    holder.join()
    assert len(messages) == 1 and f"{path} and has locked {copy.with_name('lock')}" in messages[0]


@pytest.mark.parametrize("use", ["build", "open", "given", "text", "steps", "remote"])
def test_another_node_may_replace_an_index_before_any_read(tmp_path, monkeypatch, use):
    paths = shards(tmp_path, [2, 3], per_shard=2)
    options = {"steps": {"steps": True}, "text": {"format": "dali"}}.get(use, {})
    index = Path(*tio.build_index(paths, **options))
    read, times = Source.read, iter(range(1, 1000))

    def replace_then_read(file, *arguments):
        nonlocal turn
        if file.location.basename == index.name and (turn := turn - 1) == 0:
            Path(shutil.copy(index, tmp_path / "new")).replace(index)
            os.utime(index, (next(times),) * 2)
        return read(file, *arguments)

    monkeypatch.setattr(Source, "read", replace_then_read)
    monkeypatch.delattr("torchrec_io.records.index.find.Indexer._scan")
    with serve(tmp_path) as server:
        for first in range(1, 100):
            turn = first
            monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / f"cache-{first}"))
            if use == "build":
                assert tio.build_index(paths) == [str(index)]
            elif use == "steps":
                assert len(tio.Steps(tio.TFRecordDataset(paths, FEATURES))) == 5
            elif use == "remote":
                assert count(f"{server.url}/{paths[0].name}") == 2
            else:
                assert count(paths, index=None if use == "open" else [index]) == 2
            if turn > 0:
                break
    assert first > 2
