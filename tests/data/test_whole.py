"""`dataset.column` and `dataset.lengths`. The dataset's own samples say what is right."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchrec_io as tio
from tests.support import FIXTURES, ID, example, flip, ints, numbered, plain, strings, write
from torchrec_io.cli import main
from torchrec_io.data import whole
from torchrec_io.features.image import Image
from torchrec_io.records.index import lengths
from torchrec_io.records.scanner import Scanner

TOKENS = {"tokens": tio.VarLen("int64")}
FEATURES = {
    "tokens": tio.VarLen("int64"),
    "pairs": tio.VarLen("float32", (2,)),
    "words": tio.VarLen(str),
    "steps": tio.FeatureList(tio.Fixed("int64", (3,))),
    "wave": tio.Raw("int16", (-1, 2)),
    "blob": tio.Fixed(bytes),
    "text": tio.Fixed(str),
    "tensor": tio.SerializedTensor("float32", stack=False),
    "group": {"point": tio.Fixed("int64", (2,)), "photo": tio.Image()},
    "label": tio.Fixed("int64"),
}


@pytest.fixture
def dataset(tmp_path):
    with tio.TFRecordWriter(tmp_path / "part", FEATURES, shard_size=4) as writer:
        for n in range(1, 10):
            sizes = {"tokens": range(n - 1), "pairs": np.ones((n % 3, 2)), "words": ["é"] * n}
            sizes |= {"steps": np.ones((n % 4, 3), int), "wave": np.ones((n, 2), int)}
            sizes |= {"blob": b"x" * n, "text": "é" * n, "tensor": np.ones((n + 1, 2))}
            group = {"point": [n, -n], "photo": np.ones((3, n, 2), int)}
            writer.write(sizes | {"group": group, "label": n})
    return tio.TFRecordDataset(writer.paths, FEATURES, transform=lambda sample: None)


@pytest.mark.parametrize("name", list(FEATURES)[:-2])
def test_lengths_are_those_of_the_samples(dataset, engine, name, monkeypatch):
    expected = [len(sample[name]) for sample in tio.TFRecordDataset(dataset.files, FEATURES)]
    monkeypatch.delattr(Image, "_decode_blobs")
    found = dataset.lengths(name)
    assert (found.dtype, found.tolist()) == (torch.int64, expected)
    monkeypatch.delattr(Scanner, "take")
    assert dataset.lengths(name).tolist() == expected


def test_a_column_is_one_feature_of_every_record(dataset, engine, monkeypatch):
    monkeypatch.delattr(Image, "_decode_blobs")
    monkeypatch.setattr(whole, "_BYTES_AT_ONCE", 1000)
    assert dataset.column("label").tolist() == list(range(1, 10))
    assert dataset.column("group/point").tolist() == [[n, -n] for n in range(1, 10)]
    assert dataset.column("text") == ["é" * n for n in range(1, 10)]


def test_what_has_no_column_or_no_length_is_refused(dataset):
    for method, name, message in [
        (dataset.column, "tokens", "varies in shape"),
        (dataset.column, "wave", "varies in shape"),
        (dataset.column, "point", 'Did you mean "group/point"'),
        (dataset.lengths, "label", "one number, which has no length"),
    ]:
        with pytest.raises(ValueError, match=message):
            method(name)
    with pytest.raises(TypeError, match="dict of specs"):
        tio.TFRecordDataset(dataset.files, bytes).lengths("tokens")


def test_an_empty_dataset_has_empty_ones(tmp_path):
    dataset = tio.TFRecordDataset(numbered(tmp_path, [0]), ID | TOKENS)
    assert plain([dataset.column("id"), dataset.lengths("tokens")]) == [[], []]


def test_a_tfds_slice_has_its_own_records_lengths():
    episodes = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/rlds", "train[1:]")
    expected = [len(episode["steps"]["action"]) for episode in episodes]
    assert episodes.lengths("steps/action").tolist() == expected != []


def test_a_record_that_does_not_fit_its_spec_is_named(tmp_path):
    path = write(tmp_path / "a", [example(x=ints(1, 2)), example(x=ints(1, 2, 3))])
    with pytest.raises(tio.FeatureError, match=r"record 1 .* a multiple of 2"):
        tio.TFRecordDataset(path, {"x": tio.VarLen("int64", (2,))}).lengths("x")
    path = write(tmp_path / "b", [example(x=ints(1)), example(x=strings(b"a"))])
    with pytest.raises(tio.FeatureError, match='"x" changes its kind'):
        tio.build_index(path, lengths=["x"])
    with pytest.warns(UserWarning, match='No record has any value of "y"'):
        tio.build_index(path, lengths=["y"])


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("apart", [False, True])
def test_lengths_that_were_built_ahead_serve_a_copy(tmp_path, monkeypatch, compression, apart):
    numbered(tmp_path / "data", [5, 0, 4], compression)
    where = ["--directory", str(tmp_path / "indexes")] if apart else []
    assert main(["index", str(tmp_path / "data"), "--lengths", "tokens", *where]) == 0
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.delattr(Scanner, "take")
    dataset = tio.TFRecordDataset(tmp_path / "copy", TOKENS, index=where[1] if apart else None)
    assert dataset.lengths("tokens").tolist() == [n % 4 for n in range(9)]


@pytest.mark.parametrize("fault", ["damaged", "out of date"])
def test_lengths_that_no_longer_serve_are_counted_again(tmp_path, fault):
    path = write(tmp_path / "part", [example(tokens=ints(1, 2))] * 3)
    tio.build_index(path, lengths=["tokens"])
    if fault == "damaged":
        (built,) = (tmp_path / ".torchrec_io").glob("*lengths*")
        flip(built, os.path.getsize(built) - 36)
    else:
        write(path, [example(tokens=ints(300))] * 3)  # Of the same size.
        tio.build_index(path)
    with pytest.warns(UserWarning, match="Run build_index again, with lengths="):
        found = tio.TFRecordDataset(path, TOKENS).lengths("tokens")
    assert found.tolist() == [2 if fault == "damaged" else 1] * 3


def test_racing_builders_count_each_shard_once(tmp_path, monkeypatch):
    dataset, built, build = (
        tio.TFRecordDataset(numbered(tmp_path, [50] * 4), TOKENS),
        [],
        lengths._build,
    )
    monkeypatch.setattr(lengths, "_build", lambda *a: built.append(a[1].name) or build(*a))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(dataset.lengths, ["tokens"] * 3))
    assert plain(found) == [[n % 4 for n in range(200)]] * 3 and sorted(built) == dataset.files


def test_a_damaged_record_is_an_error_or_counts_as_on_error_says(tmp_path):
    (path,) = numbered(tmp_path, [4])
    flip(path, os.path.getsize(path) - 6)
    lenient = tio.TFRecordDataset(path, ID | TOKENS, on_error="replace")
    assert lenient.lengths("tokens").tolist() == [0, 1, 2, 0]
    with pytest.warns(UserWarning, match="Replaced"):
        assert lenient.column("id").tolist() == [0, 1, 2, 0]
    with pytest.raises(tio.CorruptRecordError, match="record 3"):
        tio.TFRecordDataset(path, TOKENS).lengths("tokens")
