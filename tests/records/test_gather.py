"""Small shuffled records, gathered from mapped shards."""

import gc
import os
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.records.test_page_cache import drop
from tests.support import ID, example, flip_quietly, ids, ints, strings, write
from torchrec_io.records import open_files

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or tio.engine() != "native", reason="needs the C extension on Linux"
)

FEATURES = ID | {"blob": tio.Fixed(bytes)}
ORDER = np.random.default_rng(0).permutation(3000).tolist()


def blob(number):
    return bytes([number % 251]) * (20_000 if number % 500 == 7 else number % 300)


def records(first, change=0):
    return [example(id=ints(n ^ change), blob=strings(blob(n))) for n in range(first, first + 1000)]


@pytest.fixture
def paths(tmp_path):
    return [write(tmp_path / f"part-{n}", records(1000 * n)) for n in range(3)]


def mapped(paths):
    text = Path("/proc/self/maps").read_text()
    return sum(str(path) in text for path in paths)


def read_calls():
    return int(Path("/proc/thread-self/io").read_text().split("syscr:")[1].split()[0])


def is_right(batch, order):
    return ids([batch]) == order and batch["blob"] == list(map(blob, order))


def test_a_shuffled_batch_takes_few_reads_and_the_mappings_go_with_the_dataset(paths):
    dataset = tio.TFRecordDataset(paths, FEATURES)
    assert is_right(dataset[:], list(range(3000))) and not mapped(paths)
    before = read_calls()
    assert is_right(dataset[ORDER], ORDER)
    assert read_calls() - before < 20
    assert mapped(paths) == 3
    del dataset
    gc.collect()
    assert not mapped(paths)


def test_a_process_maps_nothing_until_it_has_read_enough_to_gain(paths):
    dataset, few = tio.TFRecordDataset(paths, FEATURES), ORDER[:100]
    assert is_right(dataset[few], few) and not mapped(paths)
    for _ in range(3):
        assert is_right(dataset[few], few)
    assert mapped(paths) == 3


def test_payloads_are_gathered_too(paths):
    payloads = [payload for n in range(3) for payload in records(1000 * n)]
    assert tio.TFRecordDataset(paths, bytes)[ORDER] == [payloads[i] for i in ORDER]


def test_cold_shards_give_the_same_batch(paths):
    dataset = tio.TFRecordDataset(paths, FEATURES)
    for path in paths:
        drop(path)
    assert is_right(dataset[ORDER], ORDER)


def test_data_that_would_not_fit_in_memory_is_not_mapped(paths, monkeypatch):
    sysconf = os.sysconf
    monkeypatch.setattr(open_files.os, "sysconf", lambda n: 9 if "PHYS" in n else sysconf(n))
    dataset = tio.TFRecordDataset(paths, FEATURES)
    assert is_right(dataset[ORDER], ORDER) and not mapped(paths)


def test_workers_and_their_parent_gather_at_once(paths):
    dataset = tio.TFRecordDataset(paths, FEATURES)
    assert is_right(dataset[ORDER], ORDER)
    for batch in DataLoader(dataset, batch_sampler=[ORDER[::-1]] * 30, num_workers=2):
        assert is_right(batch, ORDER[::-1]) and is_right(dataset[ORDER], ORDER)


def rewrite(path):
    with open(path, "r+b") as file:
        file.write(write(path.with_name("other"), records(1000, change=1)).read_bytes())
    os.utime(path, ns=(1, 1))


def replace(path):
    os.replace(write(path.with_name("other"), records(1000, change=1)), path)
    os.utime(path, ns=(1, 1))


def swap(path):
    """Put a true copy in the shard's place, and rewrite the file that is mapped."""
    shutil.copy2(moved := path.rename(path.with_name("moved")), path)
    rewrite(moved)


CHANGES = {
    "swapped": swap,
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut inside its last page": lambda path: os.truncate(path, path.stat().st_size - 9),
    "rewritten": rewrite,
    "replaced": replace,
    "deleted": os.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("verify", [True, False])
def test_a_mapped_shard_that_changes_is_our_error(paths, change, workers, verify):
    small = [i for i in ORDER if len(blob(i)) < 1000]
    dataset = tio.TFRecordDataset(paths, FEATURES, verify=verify)
    assert is_right(dataset[small], small) and mapped(paths) == 3
    CHANGES[change](paths[1])
    error = FileNotFoundError if change == "deleted" else tio.CorruptRecordError
    with pytest.raises(error, match=r"part-1 has changed|No such file.*part-1") as caught:
        list(DataLoader(dataset, batch_sampler=[small], num_workers=workers))
    # Left to the garbage collector, the DataLoader's iterator waits five seconds for its worker.
    traceback.clear_frames(caught.tb)


def test_damage_in_a_mapped_shard_names_its_record(paths):
    dataset = tio.TFRecordDataset(paths, FEATURES)
    assert is_right(dataset[ORDER], ORDER)
    flip_quietly(paths[2], -6)
    with pytest.raises(tio.CorruptRecordError, match=r"part-2, record 999 .* fails its checksum"):
        dataset[ORDER]
