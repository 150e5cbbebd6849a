"""FSDP2 with tensor parallelism, saved with torch.distributed.checkpoint, as the docs show it."""

import json
from itertools import chain
from pathlib import Path

from tests.support import numbered, torchrun


def test_a_mesh_shards_by_its_data_parallel_rank_and_resumes_exactly(tmp_path):
    numbered(tmp_path / "data", [30, 1, 0, 12])
    torchrun(4, Path(__file__).with_name("mesh_job.py"), cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert (ranks[0], ranks[2]) == (ranks[1], ranks[3])  # The tensor-parallel groups.
    assert ranks[0]["stream"] != ranks[0]["dataset"]
    for kind in ("stream", "dataset"):
        for whole, *parts in (rank[kind] for rank in ranks):
            assert [batch for part in parts for batch in part["seen"]] == whole["seen"]
            assert parts[0]["weights"] != parts[-1]["weights"] == whole["weights"]
        first, second = (ranks[rank][kind][0]["seen"] for rank in (0, 2))
        assert first[:3] != first[3:]
        for epoch in (slice(3), slice(3, None)):
            assert sorted(chain(*first[epoch], *second[epoch])) == list(range(43))
