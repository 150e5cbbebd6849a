import threading

import pytest
from torch.utils.data import Subset

import torchrec_io as tio
from tests.support import FIXTURES, ID, numbered
from torchrec_io.data.loading import thread_count

PHOTO = {"photo": tio.Image()}


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path, [40])


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(thread_count, "cpu_count", lambda: 96)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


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
        [1, 2, 3],
    ]
    assert list(map(thread_count.default_threads, many + few)) == [32] * 5 + [8] * 5


@pytest.mark.parametrize(("ranks", "expected"), [(1, 8), (32, 3), (200, 1)])
def test_a_loader_starts_its_ranks_share(paths, monkeypatch, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    before = set(threading.enumerate())
    for _ in tio.Loader(tio.TFRecordDataset(paths, ID), 1):
        assert len(set(threading.enumerate()) - before) == expected
        break
