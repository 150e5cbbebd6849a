"""What users have stored must open in every later release.

Never regenerate a `v*` folder. A new format gets a new one, from `write_samples`.
"""

import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import torchrec_io as tio
from tests.support import ID, id_batches, plain
from torchrec_io.data import order
from torchrec_io.records.scanner import Scanner

FEATURES = ID | {"raw": tio.Raw("int16", ("n",)), "tensor": tio.SerializedTensor("float32", (2,))}


def sample(n):
    return {"id": n, "raw": [n] * (n % 3), "tensor": [n, -0.5]}


def resumables(data):
    def stream(**options):
        return tio.TFRecordStream(data, ID, shuffle=True, seed=3, buffer_size=16, **options)

    return {
        "map": tio.Loader(
            tio.TFRecordDataset(data, ID), 3, shuffle=True, seed=3, rank=1, world_size=2
        ),
        "stream": tio.Loader(stream(), 5, num_workers=2),
        "ranks": tio.Loader(stream(rank=1, world_size=2), 3),
        "mixture": tio.Loader(tio.Mixture([stream(), stream(interleave=1)], [2, 1], seed=4), 9),
        "iterator": iter(stream(batch_size=5)),
    }


def write_samples(folder):
    with tio.TFRecordWriter(folder / "data/part", FEATURES, shard_size=20) as writer:
        for n in range(50):
            writer.write(sample(n))
    tio.build_index(folder / "data")
    lines = []
    for name, source in resumables(folder / "data").items():
        assert len(list(islice(source, 2))) == 2
        state = source.state_dict()
        source.load_state_dict(state)
        lines.append(json.dumps([name, state, id_batches(source)]) + "\n")
    (folder / "states.jsonl").write_text("".join(lines))


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.delattr(Scanner, "skip")  # So that the stored index has to serve.
    return shutil.copytree(request.param, tmp_path / "copy", copy_function=shutil.copy)


def test_stored_records_and_indexes_open(stored, engine):
    assert plain(list(tio.TFRecordDataset(stored / "data", FEATURES))) == list(
        map(sample, range(50))
    )


def test_stored_states_resume_in_the_same_order(stored, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("TORCHREC_IO_CACHE", str(stored / "cache"))
    sources = resumables(stored / "data")
    for name, state, rest in map(json.loads, (stored / "states.jsonl").read_text().splitlines()):
        (source := sources.pop(name)).load_state_dict(state)
        assert id_batches(source) == rest != []
    assert not sources


def test_the_order_of_a_large_dataset_is_pinned():
    assert order.permute(np.arange(3), 10**10, order.key("order", 0, 1)).tolist() == [
        1102712262,
        2894410883,
        3577859398,
    ]
