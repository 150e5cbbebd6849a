import hashlib
import json
import pickle

import pytest
import torch

import torchrec_io as tio
from tests.support import FIXTURES, example, ints, plain, strings, write

pytestmark = pytest.mark.usefixtures("engine")

STRINGS = [hashlib.shake_128(b"%d" % size).digest(size) for size in range(301)]
TENSORFLOW = json.loads((FIXTURES / "hashes.json").read_text())
IDS = TENSORFLOW["1000"]


def read(tmp_path, spec, *rows):
    records = [example() if row is None else example(x=strings(*row)) for row in rows]
    return tio.TFRecordDataset(write(tmp_path / "data", records), {"x": spec})


@pytest.mark.parametrize("buckets", TENSORFLOW)
def test_strings_of_every_length_get_tensorflows_ids(tmp_path, buckets):
    dataset = read(tmp_path, tio.Hash(int(buckets)), *([string] for string in STRINGS))
    assert dataset[:]["x"].tolist() == TENSORFLOW[buckets]
    assert (dataset[7]["x"].dtype, dataset[7]["x"].shape) == (torch.int64, ())


def test_lists_of_strings_batch_as_ragged_or_padded(tmp_path):
    rows = [STRINGS[:3], None, [], STRINGS[3:4]]
    batch = read(tmp_path, tio.VarLen(tio.Hash(1000)), *rows)[:]["x"]
    assert (type(batch), plain(batch)) == (tio.Ragged, [IDS[:3], [], [], IDS[3:4]])
    padded = read(tmp_path, tio.VarLen(tio.Hash(1000), pad=-1), *rows)
    assert plain(padded[[0, 3]]["x"]) == [IDS[:3], [IDS[3], -1, -1]]
    assert padded[[1, 2]]["x"].shape == (2, 0)
    assert padded[1]["x"].dtype == torch.int64


def test_a_long_list_is_hashed_into_two_tables(tmp_path):
    path = write(tmp_path / "data", [example(x=strings(*STRINGS * 12))])
    features = {size: tio.VarLen(tio.Hash(int(size)), key="x") for size in TENSORFLOW}
    expected = {size: ids * 12 for size, ids in TENSORFLOW.items()}
    assert plain(tio.TFRecordDataset(path, features)[0]) == expected


@pytest.mark.parametrize(("default", "expected"), [(-1, -1), (STRINGS[9], IDS[9]), ("", IDS[0])])
def test_the_default_serves_for_no_value_but_not_for_an_empty_string(tmp_path, default, expected):
    dataset = read(tmp_path, tio.Hash(1000, default=default), None, [b""], [], STRINGS[5:6])
    assert dataset[:]["x"].tolist() == [expected, IDS[0], expected, IDS[5]]
    assert dataset[0]["x"].tolist() == expected


def test_one_key_is_read_as_strings_and_into_two_tables(tmp_path):
    path = write(tmp_path / "data", [example(x=strings(STRINGS[20]))])
    features = {size: tio.Hash(int(size), key="x") for size in TENSORFLOW} | {"x": tio.Fixed(bytes)}
    expected = {size: ids[20] for size, ids in TENSORFLOW.items()} | {"x": STRINGS[20]}
    assert plain(tio.TFRecordDataset(path, features)[0]) == expected


def test_steps_are_hashed(tmp_path):
    steps = {"one": [strings(s) for s in STRINGS[:2]], "many": [strings(*STRINGS[:2]), strings()]}
    features = {
        "one": tio.FeatureList(tio.Hash(1000)),
        "many": tio.FeatureList(tio.VarLen(tio.Hash(1000))),
    }
    dataset = tio.TFRecordDataset(write(tmp_path / "data", [example(lists=steps)]), features)
    assert plain(dataset[:]) == {"one": [IDS[:2]], "many": [[IDS[:2], []]]}


def test_what_is_not_one_string_is_an_error(tmp_path):
    dataset = read(tmp_path, tio.Hash(10), [b"a"], [b"a", b"b"], None)
    with pytest.raises(tio.FeatureError, match=r"record 1 .* 2 values.*VarLen\(Hash\(buckets=10"):
        dataset[:2]
    with pytest.raises(tio.FeatureError, match=r"record 2 .*default="):
        dataset[[0, 2]]
    numbers = write(tmp_path / "numbers", [example(x=ints(1))])
    with pytest.raises(tio.FeatureError, match="int64_list"):
        tio.TFRecordDataset(numbers, {"x": tio.Hash(10)})[0]


@pytest.mark.parametrize("buckets", [0, -1, 2**63, 1e6, "10", True, None])
def test_buckets_must_be_a_positive_int64(buckets):
    with pytest.raises((TypeError, ValueError), match="buckets must be"):
        tio.Hash(buckets)


def test_a_writer_takes_the_strings(tmp_path):
    features = pickle.loads(pickle.dumps({"a": tio.Hash(1000), "b": tio.VarLen(tio.Hash(1000))}))
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        writer.write({"a": "", "b": STRINGS[1:3]})
        with pytest.raises(tio.FeatureError, match="give the string"):
            writer.write({"a": 3, "b": []})
    assert plain(tio.TFRecordDataset(tmp_path / "data", features)[0]) == {
        "a": IDS[0],
        "b": IDS[1:3],
    }
