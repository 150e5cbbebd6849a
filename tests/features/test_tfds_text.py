import json
import shutil

import pytest

import torchrec_io as tio
from tests.features.test_tfds import TFDS, old
from tests.support import example, ints, strings, write

STORED = [b"caf\xe9", "café".encode(), b"\xff\0"]
READ = ["caf\udce9", "café", "\udcff\0"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TFDS / "scalar/1.0.0", tmp_path / "data")


def describe(folder, features, payloads):
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", features)))
    return write(next(folder.glob("*.tfrecord*")), payloads)


def sequence(feature, length=None):
    return old("Sequence", {"feature": feature, "length": length})


def test_text_that_is_not_utf8_keeps_its_bytes(folder, tmp_path, engine):
    text = old("Text", {})
    features = {"one": text, "many": sequence(text), "three": sequence(text, 3)}
    lists = {"many": strings(*STORED), "three": strings(*STORED)}
    payloads = [example(dict(sorted({**lists, "one": strings(s)}.items()))) for s in STORED]
    path = describe(folder, features, payloads)
    dataset = tio.TFRecordDataset.from_tfds(folder, "train")
    assert dataset[:] == {"one": READ, "many": [READ] * 3, "three": [READ] * 3}
    with tio.TFRecordWriter(tmp_path / "copy", dataset.features) as writer:
        for sample in dataset:
            writer.write(sample)
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


def test_so_does_text_in_nested_sequences(folder):
    stored = {"x/ragged_flat_values": strings(*STORED), "x/ragged_row_lengths_0": ints(1, 2)}
    describe(folder, {"x": sequence(sequence(old("Text", {})))}, [example(stored)] * 3)
    assert tio.TFRecordDataset.from_tfds(folder, "train")[0] == {"x": [READ[:1], READ[1:]]}


def test_a_wrong_count_of_texts_is_still_an_error(folder):
    describe(folder, {"x": old("Text", {})}, [example(x=strings(*STORED))] * 3)
    with pytest.raises(tio.FeatureError, match="holds 3 values"):
        tio.TFRecordDataset.from_tfds(folder, "train")[0]
