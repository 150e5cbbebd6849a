import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import FIXTURES, ID, example, flip, framed, ints, numbered, plain, write

SIZES = [3, 0, 5, 4]
PLACES = [[file, record] for file, size in enumerate(SIZES) for record in range(size)]
FEATURES = ID | {"from": {"where": tio.Origin()}}


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_each_sample_says_where_it_is_from(tmp_path, engine, compression):
    paths = numbered(tmp_path, SIZES, compression)
    dataset = tio.TFRecordDataset(paths, FEATURES)
    stream = tio.TFRecordStream(paths, FEATURES, shuffle=True, buffer_size=4)
    assert dataset.files == stream.files == list(map(str, paths))
    assert dataset[4]["from"]["where"].dtype == torch.int64
    for batches in (
        DataLoader(dataset, 5, shuffle=True),
        DataLoader(tio.TFRecordDataset(paths, FEATURES, transform=dict), 5),
        DataLoader(stream, 5),
        tio.Loader(dataset, 5, shuffle=True),
        tio.Loader(stream, 5),
    ):
        pairs = [zip(plain(b["id"]), plain(b["from"]["where"]), strict=True) for b in batches]
        assert sorted(pair for batch in pairs for pair in batch) == list(enumerate(PLACES))


def test_alone_it_needs_no_example_but_still_checks_the_record(tmp_path, engine):
    path = write(tmp_path / "data", [b"no Example", b"nor this"])
    assert plain(tio.TFRecordDataset(path, {"at": tio.Origin()})[:]) == {"at": [[0, 0], [0, 1]]}
    assert plain(list(DataLoader(tio.TFRecordStream(path, tio.Origin()), 2))) == [[[0, 0], [0, 1]]]
    flip(path, -6)
    with pytest.raises(tio.CorruptRecordError, match="record 1"):
        tio.TFRecordDataset(path, {"at": tio.Origin()})[:]


def test_it_may_have_the_name_of_a_stored_feature(tmp_path):
    features = {"id": tio.Origin(), "raw": tio.VarLen("int64", key="id")}
    sample = tio.TFRecordDataset(numbered(tmp_path, [1, 2]), features)[2]
    assert plain(sample) == {"id": [1, 1], "raw": [2]}


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
def test_a_tfds_slice_keeps_the_numbers_of_the_whole_file(kind):
    folder, options = FIXTURES / "tfds/splits", {"features": {"at": tio.Origin()}, "select": ["id"]}
    whole = plain(list(kind.from_tfds(folder, "train", **options)))
    assert plain(list(kind.from_tfds(folder, "train[5:]", **options))) == whole[5:]
    assert whole[5]["at"] == [0, 5]
    last = kind.from_tfds(folder, "train[-1:]+test[:1]", **options)
    names = [last.files[sample["at"][0]].rpartition("splits-")[2] for sample in last]
    assert names == ["train.tfrecord-00002-of-00003", "test.tfrecord-00000-of-00003"]


def test_the_writer_leaves_it_out(tmp_path):
    with tio.TFRecordWriter(tmp_path / "out", FEATURES) as writer:
        writer.write({"id": 1, "from": {"where": torch.tensor([0, 7])}})
        writer.write({"id": 2})
    assert (tmp_path / "out").read_bytes() == framed(example(id=ints(1)), example(id=ints(2)))


def test_it_takes_no_key_and_is_no_item():
    for make in (tio.VarLen, tio.FeatureList, lambda _: tio.Origin(key="id")):
        with pytest.raises(TypeError):
            make(tio.Origin())
