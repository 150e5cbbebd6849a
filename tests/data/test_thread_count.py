import os
import threading
import time

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import torchrec_io as tio
from tests.support import FIXTURES, ID, numbered
from torchrec_io.data.loading import thread_count

PHOTO = {"photo": tio.Image()}


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path, [40])


@pytest.fixture(autouse=True)
def cgroups(monkeypatch, tmp_path):
    """Pretends a machine of 96 cores and no launcher. Returns its empty tree of cgroups."""
    monkeypatch.setattr(thread_count, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    for name in [name for name in os.environ if "WORLD_SIZE" in name or "SLURM" in name]:
        monkeypatch.delenv(name)
    (root := tmp_path / "cgroup").mkdir()
    (root / "own").write_text("0::/pods/mine\n")
    monkeypatch.setattr(thread_count, "_CGROUPS", root)
    monkeypatch.setattr(thread_count, "_OWN_CGROUP", root / "own")
    return root


def test_only_images_without_a_transform_get_more_than_eight(paths):
    photos, numbers = tio.TFRecordDataset(paths, PHOTO), tio.TFRecordDataset(paths, ID)
    episodes = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/rlds", "train")
    many = [
        photos,
        Subset(photos, [0]),
        tio.TFRecordStream(paths, {"frames": tio.VarLen(tio.Image())}),
        tio.Mixture([photos, photos], [1, 1]),
        tio.Steps(episodes),
    ]
    few = [
        numbers,
        tio.TFRecordDataset(paths, PHOTO, transform=dict),
        tio.TFRecordStream(paths, bytes),
        tio.Mixture([photos, numbers], [1, 1]),
        ConcatDataset([photos, numbers]),
    ]
    assert list(map(thread_count.default_threads, many + few)) == [32] * 5 + [8] * 5


@pytest.mark.parametrize(("ranks", "expected"), [(1, 8), (32, 3), (200, 1)])
def test_a_loader_starts_its_ranks_share(paths, monkeypatch, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    before = set(threading.enumerate())
    for _ in tio.Loader(tio.TFRecordDataset(paths, ID), 1):
        assert len(set(threading.enumerate()) - before) == expected
        break


@pytest.mark.parametrize(
    ("variables", "allowed", "gpus", "expected"),
    [
        ({}, 96, 8, 96),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "64"}, 96, 8, 12),
        ({"LOCAL_WORLD_SIZE": "8"}, 12, 8, 12),  # Bound to its own cores,
        ({"LOCAL_WORLD_SIZE": "8"}, 48, 8, 12),  # or to a socket.
        ({"WORLD_SIZE": "4"}, 96, 8, 24),  # Lightning, on one node
        ({"WORLD_SIZE": "32"}, 96, 8, 12),  # and on four.
        ({"SLURM_NTASKS_PER_NODE": "8", "WORLD_SIZE": "16"}, 96, 8, 12),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 96, 8, 24),
        ({"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "5"}, 96, 8, 5),
        ({"SLURM_CPUS_PER_TASK": "40", "LOCAL_WORLD_SIZE": "4"}, 40, 8, 10),  # torchrun in a task
    ],
)
def test_a_ranks_share_follows_its_launcher(monkeypatch, variables, allowed, gpus, expected):
    monkeypatch.setattr(thread_count, "cpu_count", lambda: allowed)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert thread_count.cores_of_this_rank() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "550000 100000\n"}, 3),
        ({"pods/cpu.max": "400000 100000\n", "pods/mine/cpu.max": "max 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpuset.cpus.effective": "0-7,9,48-54\n"}, 8),
    ],
)
def test_two_ranks_share_a_cgroups_limit(monkeypatch, cgroups, files, expected):
    monkeypatch.setattr(thread_count, "cpu_count", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for name, text in files.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text)
    assert thread_count.cores_of_this_rank() == expected


class Unsafe:
    """Notes how many calls were ever under way at once."""

    def __init__(self):
        self.running, self.most = [], 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.running.append(index)
        time.sleep(0.002)
        self.most = max(self.most, len(self.running))
        self.running.remove(index)
        return index


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(d, range(40)), lambda d: tio.Mixture([d], [1])]
)
def test_another_librarys_dataset_is_called_by_one_thread_at_a_time(wrap):
    data = Unsafe()
    assert len(list(zip(tio.Loader(wrap(data), 4), tio.Loader(wrap(data), 4), strict=True))) == 10
    assert data.most == 1
    list(tio.Loader(wrap(data), 4, threads=4))
    assert data.most > 1


def test_a_collator_may_draw_on_another_loop_over_the_same_dataset():
    others = iter(tio.Loader(data := Unsafe(), 4))
    assert len(list(tio.Loader(data, 4, collate_fn=lambda samples: next(others)))) == 10
