import pickle

import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import ID, example, flip, ints, numbered, write
from torchrec_io.errors import UndecodableError

ODD_NAMES = ["plain", "a, record 7: b", "Caught: (byte 3)", "caf\xe9 \\d+", "two\nlines"]


def caught(work, *arguments):
    with pytest.raises(tio.TFRecordError) as found:
        work(*arguments)
    return found.value


def test_an_error_carries_its_place_through_a_worker_and_a_pickle(tmp_path):
    # The record's own text names another place.
    payloads = [example(id=ints(0)), example({"x, record 9 (byte 0): y": ints(1)})]
    paths = [write(tmp_path / name, payloads) for name in ODD_NAMES]
    dataset = tio.TFRecordDataset(paths, ID)
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    for number, name in enumerate(dataset.files):
        direct, rebuilt = caught(dataset.__getitem__, 2 * number + 1), caught(next, batches)
        assert "Original Traceback" in str(rebuilt)
        for error in (direct, rebuilt, *pickle.loads(pickle.dumps([direct, rebuilt]))):
            assert type(error) is tio.FeatureError
            assert (error.file, error.record) == (name, 1)
    assert not list(batches)


def test_damage_and_limits_carry_their_place(tmp_path):
    paths = numbered(tmp_path, [2, 3])
    error = caught(list, tio.TFRecordStream(paths, ID, max_record_bytes=5))
    assert (error.file, error.record) == (str(paths[0]), 0)
    flip(paths[1], -6)
    for kind in (tio.TFRecordDataset, tio.TFRecordStream):
        error = caught(list, tio.Loader(kind(paths, ID), 2))
        assert (error.file, error.record) == (str(paths[1]), 2)


def test_the_writer_names_the_record_that_it_refuses(tmp_path):
    with tio.TFRecordWriter(tmp_path / "out", ID) as writer:
        writer.write({"id": 1})
        error = caught(writer.write, {"id": "one"})
    assert (error.file, error.record) == (str(tmp_path / "out"), 1)


def test_an_error_about_no_one_record_has_no_place():
    for error in (tio.TFRecordError(), tio.FeatureError("The files have no records.")):
        assert error.file is error.record is None


def test_an_undecodable_value_is_a_feature_error_that_keeps_its_row():
    error = pickle.loads(pickle.dumps(UndecodableError("a, record 12 (byte 1,024): half.", 3)))
    assert isinstance(error, tio.FeatureError)
    assert (error.file, error.record, error.row) == ("a", 12, 3)
    assert str(error) == "a, record 12 (byte 1,024): half."
