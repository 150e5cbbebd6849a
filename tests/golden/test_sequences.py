"""Stored lengths, and states of packed and sampled runs. Never regenerate `sequences`."""

import json
import shutil
from itertools import islice
from pathlib import Path

import torchrec_io as tio
from tests.support import example, ints, write
from torchrec_io.records.scanner import Scanner

LENGTHS = [n * n % 11 for n in range(14)]


def resumables(data):
    dataset = tio.TFRecordDataset(data, {"ids": tio.VarLen("int64", pad=0)})
    joined, fitted = (tio.Packed(dataset, 6, split=split, eos=1) for split in (True, False))
    buckets = tio.BucketSampler(dataset.lengths("ids"), max_tokens=18, seed=2)
    schedule = {0: [1, 0], 3: [1, 2]}
    return {
        "joined": tio.Loader(joined, 2, shuffle=True),
        "fitted": tio.Loader(fitted, 2, shuffle=True),
        "buckets": tio.Loader(dataset, batch_sampler=buckets),
        "list": tio.Loader(dataset, 2, sampler=[3, 3, 9, 1, 4, 7]),
        "schedule": tio.Loader(tio.Mixture([joined, fitted], schedule, stop="never"), 2),
    }


def next_ids(loader, count):
    return [batch["ids"].tolist() for batch in islice(loader, count)]


def write_samples(folder):
    payloads = [example(ids=ints(*range(10 * n, 10 * n + size))) for n, size in enumerate(LENGTHS)]
    tio.build_index(write(folder / "data/part", payloads), lengths=["ids"])
    lines = []
    for name, loader in resumables(folder / "data").items():
        next_ids(loader, 2)
        loader.load_state_dict(state := loader.state_dict())
        lines.append(json.dumps([name, state, next_ids(loader, 4)]) + "\n")
    (folder / "states.jsonl").write_text("".join(lines))


def test_stored_lengths_open_and_stored_states_resume(tmp_path, monkeypatch, engine):
    monkeypatch.delattr(Scanner, "take")  # So that the stored lengths have to serve.
    stored = Path(__file__).parent / "sequences"
    copy = shutil.copytree(stored, tmp_path / "copy", copy_function=shutil.copy)
    dataset = tio.TFRecordDataset(copy / "data", {"ids": tio.VarLen("int64")})
    assert dataset.lengths("ids").tolist() == LENGTHS
    loaders = resumables(copy / "data")
    for name, state, rest in map(json.loads, (copy / "states.jsonl").read_text().splitlines()):
        (loader := loaders.pop(name)).load_state_dict(state)
        assert next_ids(loader, 4) == rest != []
    assert not loaders
