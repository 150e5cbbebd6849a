import gc
import os
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier, BrokenBarrierError

import pytest

import torchrec_io as tio
from tests.support import ID, example, ids, ints, numbered, open_files, write
from torchrec_io.records import open_files as tables

SHARDS = 60
ALL = list(range(2 * SHARDS))


@pytest.fixture
def allow():
    """Sets `ulimit -n`."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[1] < 4096:
        pytest.skip("the hard limit on open files is too low")
    gc.collect()
    yield lambda count: resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [2] * SHARDS)


def epoch(dataset, **options):
    return sorted(ids(tio.Loader(dataset, 120, shuffle=True, **({"threads": 0} | options))))


def high_descriptors():
    return [fd for fd in map(int, os.listdir("/dev/fd")) if fd >= 1024]


@pytest.mark.parametrize(("limit", "kept"), [(4096, SHARDS), (1064, 20), (1024, 0), (256, 0)])
def test_shards_stay_open_within_the_limit_until_the_dataset_dies(paths, allow, limit, kept):
    allow(limit)
    dataset, before = tio.TFRecordDataset(paths, ID), open_files()
    assert epoch(dataset) == epoch(dataset) == ALL
    assert open_files() - before == len(high_descriptors()) == kept
    del dataset
    gc.collect()
    assert open_files() == before


def test_few_shards_and_reading_in_order_keep_nothing_open(paths, allow):
    allow(4096)
    few, many = tio.TFRecordDataset(paths[:30], ID), tio.TFRecordDataset(paths, ID)
    assert (epoch(few), ids(tio.Loader(many, 8, threads=0))) == (ALL[:60], ALL)
    assert not high_descriptors()


def test_kept_shards_are_read_without_being_opened_again(paths, allow):
    if tio.engine() != "native":
        pytest.skip("the reference engine opens files by name")
    allow(4096)
    dataset = tio.TFRecordDataset(paths, ID)
    epoch(dataset)
    paths[0].parent.rename(paths[0].parent.with_name("moved"))
    assert epoch(dataset) == ALL


def test_threads_that_race_keep_one_descriptor_for_each_shard(paths, allow, monkeypatch):
    allow(4096)
    dataset, together, open_one = tio.TFRecordDataset(paths, ID), Barrier(2), tables._open

    def open_together(*args):
        with suppress(BrokenBarrierError):
            together.wait(timeout=1)
        return open_one(*args)

    monkeypatch.setattr(tables, "_open", open_together)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(epoch, [dataset] * 2)) == [ALL, ALL]
    assert len(high_descriptors()) == SHARDS


def test_copies_and_workers_read_the_same(paths, allow):
    allow(4096)
    dataset = tio.TFRecordDataset(paths, ID)
    assert epoch(dataset) == epoch(dataset, num_workers=2) == ALL
    copy = pickle.loads(pickle.dumps(dataset))
    del dataset
    gc.collect()
    assert not high_descriptors()
    assert epoch(copy, threads=2) == ALL


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_kept_shard_that_changes_is_an_error(paths, allow, engine, is_replaced):
    allow(4096)
    paths[7] = write(paths[7], [example(id=ints(14)), example(id=ints(15))])
    dataset = tio.TFRecordDataset(paths, ID)
    assert epoch(dataset) == ALL
    if is_replaced:
        paths[7].unlink()
    write(paths[7], [example(id=ints(1)), example(id=ints(2))])  # The same size, and sound.
    os.utime(paths[7], ns=(1, 1))
    with pytest.raises(tio.CorruptRecordError, match=f"{paths[7].name} has changed"):
        epoch(dataset)
