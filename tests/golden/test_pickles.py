"""Specs and a Ragged that an earlier release pickled must still load, and read what they read.

Never regenerate `pickles`. The first release wrote it, by `write_samples`.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, plain
from torchrec_io.features.fields import flatten

PICKLES = Path(__file__).parent / "pickles"
OPTIONS = {
    "named": tio.Raw("uint8", ("rows", -1), pad=7, key="pixels"),
    "loose": tio.SerializedTensor("int16", (None,), stack=False, max_fill_bytes=99),
    "absent": tio.Raw("float32", (2,), default=0.5),
    "small": tio.Image("L", size=(2, 3), default=9),
    "group": {"frames": tio.VarLen(tio.Image(pad=1)), "names": tio.VarLen(str)},
    "clips": tio.FeatureList(tio.Image(size=(2, 2)), pad=0),
}


def sample(n):
    gray = torch.full((1, 4, 6), 40 * n, dtype=torch.uint8)  # Any filter resizes it alike.
    return {
        "named": torch.full((n, 2), n),
        "loose": range(n),
        "small": gray if n > 1 else None,
        "group": {"frames": [gray[:, :n].expand(3, -1, -1)] * n, "names": ["é"] * n},
        "clips": [gray.expand(3, -1, -1)] * n,
    }


def files_of(name, folder):
    own = {"specs": FIXTURES / "specs.tfrecord", "options": folder / "options.tfrecord"}
    return own.get(name) or sorted((FIXTURES / "tfds" / name).glob("*/*-train.tfrecord*"))


def results(name, features, folder):
    dataset = tio.TFRecordDataset(files_of(name, folder), features)
    return describe([dataset[0], dataset[1], dataset[:] if name == "options" else dataset[:1]])


def write_samples(folder):
    with tio.TFRecordWriter(folder / "options.tfrecord", OPTIONS) as writer:
        for n in (1, 2, 3):
            writer.write(sample(n))
    groups = {"specs": SPECS, "options": OPTIONS}
    for path in sorted((FIXTURES / "tfds").iterdir()):
        groups[path.name] = tio.TFRecordDataset.from_tfds(path, "train").features
    (folder / "specs.pickle").write_bytes(pickle.dumps(groups))
    lines = [json.dumps([name, results(name, groups[name], folder)]) + "\n" for name in groups]
    (folder / "results.jsonl").write_text("".join(lines))
    ragged = tio.Ragged(torch.tensor([1.5, 2, 3]), torch.tensor([0, 1, 1, 3]))
    (folder / "ragged.pickle").write_bytes(pickle.dumps(ragged))
    torch.save({"tokens": ragged}, folder / "ragged.pt")


@pytest.fixture
def groups():
    return pickle.loads((PICKLES / "specs.pickle").read_bytes())


def test_pickled_specs_read_what_they_read_then(groups, engine):
    stored = dict(map(json.loads, (PICKLES / "results.jsonl").read_text().splitlines()))
    assert list(stored) == list(groups)
    for name, features in groups.items():
        assert results(name, features, PICKLES) == stored[name], name


def test_pickled_specs_equal_new_ones_and_pickle_again(groups):
    assert groups["options"] == OPTIONS
    assert pickle.loads(pickle.dumps(groups)) == groups
    text = repr([field.spec for field in flatten(groups)])
    kinds = "Fixed VarLen Raw SerializedTensor Image FeatureList"
    for kind in f"{kinds} FloatImage EncodedTensor Viewed Nested".split():
        assert f" {kind}(" in text


def test_pickled_specs_still_write(groups, tmp_path):
    with tio.TFRecordWriter(tmp_path / "options.tfrecord", groups["options"]) as writer:
        for n in (1, 2, 3):
            writer.write(sample(n))
    assert results("options", OPTIONS, tmp_path) == results("options", OPTIONS, PICKLES)


def test_a_pickled_or_saved_ragged_loads():
    saved = torch.load(PICKLES / "ragged.pt", weights_only=False)["tokens"]
    for ragged in (saved, pickle.loads((PICKLES / "ragged.pickle").read_bytes())):
        assert type(ragged) is tio.Ragged
        assert plain(ragged) == [[1.5], [], [2, 3]]
        assert plain(ragged.to(torch.int64).to_padded(-1)) == [[1, -1], [-1, -1], [2, 3]]
