import json
from pathlib import Path

import pytest

from tests.support import flip, numbered, torchrun

JOB = Path(__file__).with_name("ddp_job.py")


def check_epochs(folder, ranks, expected, repeats=0):
    """Each rank has saved its batches of each of two epochs."""
    per_rank = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    first, second = zip(*per_rank, strict=True)
    assert all(before != after for before, after in zip(first, second, strict=True))
    for epoch in (first, second):
        seen = [i for batches in epoch for batch in batches for i in batch]
        assert len(set(map(len, epoch))) == 1
        assert (set(seen), len(seen)) == (set(expected), len(expected) + repeats)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_three_ranks_of_two_workers_finish_on_uneven_shards(tmp_path, context):
    numbered(tmp_path / "data", [1, 90, 0, 6])
    torchrun(3, JOB, context, "raise", cwd=tmp_path)
    check_epochs(tmp_path, 3, range(97), repeats=2)


def test_two_ranks_finish_despite_a_damaged_record(tmp_path):
    flip(numbered(tmp_path / "data", [25, 9])[1], 2)
    done = torchrun(2, JOB, "fork", "skip", cwd=tmp_path)
    assert "Skipped: data/part-00001, record 0 (byte 0)" in done.stderr
    check_epochs(tmp_path, 2, set(range(34)) - {25}, repeats=1)
