"""What `rank=` and `world_size=` mean in a job, here the third of four processes."""

import pytest

import torchrec_io as tio
from tests.support import ID, ids, numbered

KINDS = {
    "dataset": lambda files, **given: tio.Loader(tio.TFRecordDataset(files, ID), 2, **given),
    "stream": lambda files, **given: tio.Loader(tio.TFRecordStream(files, ID, **given), 2),
    "mixture": lambda files, **given: tio.Loader(
        tio.Mixture([tio.TFRecordDataset(files, ID)], [1]), 2, **given
    ),
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    return numbered(tmp_path / "data", [8])


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [4, 5]),
        ({"rank": 2}, [4, 5]),
        ({"world_size": 4}, [4, 5]),
        ({"rank": 0, "world_size": 4}, [0, 1]),
        ({"world_size": 1}, list(range(8))),
    ],
    ids=str,
)
def test_what_is_left_out_is_the_jobs(files, kind, given, expected):
    assert ids(KINDS[kind](files, **given)) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rank": 0}, r"rank=0 is not this process's \(2 of 4\). Give world_size= too"),
        ({"rank": 1}, r"rank=1 is not this process's \(2 of 4\). Give world_size= too"),
        ({"world_size": 2}, r"world_size=2 is not this job's \(4\). Give rank= too"),
        ({"rank": 2, "world_size": 2}, "rank=2 does not fit world_size=2"),
    ],
    ids=str,
)
def test_half_of_another_layout_is_refused(files, kind, given, message):
    with pytest.raises(ValueError, match=message):
        KINDS[kind](files, **given)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_given_before_the_job_began_is_checked_at_use(files, monkeypatch, kind):
    monkeypatch.delenv("RANK")
    loader = KINDS[kind](files, rank=0)
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ValueError, match="rank=0 is not this process's"):
        list(loader)
