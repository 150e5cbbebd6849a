"""States of mixtures and filters that commit 09c6956 saved. Never regenerate mixtures.jsonl."""

import json
from itertools import islice
from pathlib import Path

import torchrec_io as tio

HERE = Path(__file__).parent
ID = {"id": tio.Fixed("int64")}


def resumables(rank):
    def stream(**options):
        ranks = {"rank": rank, "world_size": 2}
        return tio.TFRecordStream(HERE / "v1/data", ID, shuffle=True, **ranks, **options)

    def datasets():
        return tio.Mixture([dataset, dataset], [3, 1], seed=2, stop="never")

    dataset = tio.TFRecordDataset(HERE / "v1/data", ID)
    filtered = stream(filter=lambda sample: sample["id"] % 3 == 0)
    return {
        "datasets": tio.Loader(datasets(), 4, rank=rank, world_size=2),
        "filter": tio.Loader(tio.Mixture([filtered, stream()], [1, 1], stop="never"), 4),
        "drop_last": tio.Loader(
            tio.Mixture([stream(batch_size=5, drop_last=True), dataset], [1, 1])
        ),
        "nested": tio.Loader(tio.Mixture([datasets(), dataset], [1, 1]), 4),
    }


def next_ids(loader):
    return [batch["id"].tolist() for batch in islice(loader, 4)]


def write_samples(path):
    lines = []
    for name, saver in resumables(0).items():
        next_ids(saver)
        state, rests = saver.state_dict(), []
        for rank in range(2):
            (loader := resumables(rank)[name]).load_state_dict(state)
            rests.append(next_ids(loader))
        lines.append(json.dumps([name, state, rests]) + "\n")
    path.write_text("".join(lines))


def test_stored_states_resume_each_rank_in_the_same_order():
    stored = list(map(json.loads, (HERE / "mixtures.jsonl").read_text().splitlines()))
    assert [name for name, _, _ in stored] == list(resumables(0))
    for name, state, rests in stored:
        for rank, rest in enumerate(rests):
            (loader := resumables(rank)[name]).load_state_dict(state)
            assert next_ids(loader) == rest != []
