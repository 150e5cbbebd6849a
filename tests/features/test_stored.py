"""`features=None`, and `infer_features`."""

import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import FIXTURES, example, floats, ints, plain, strings, write

pytestmark = pytest.mark.usefixtures("engine")


def test_everything_comes_as_stored_whatever_is_missing(tmp_path):
    records = [
        example(i=ints(1, 2), never=b""),
        b"",
        example(i=b"", f=floats(0.5), b=strings(b"x\0"), lists={"i": [ints(3), b""]}),
    ]
    dataset = tio.TFRecordDataset(write(tmp_path / "data", records))
    assert plain(dataset[:]) == {
        "b": [[], [], [b"x\0"]],
        "f": [[], [], [0.5]],
        "i": [[1, 2], [], []],
        "feature_lists/i": [[], [], [[3], []]],
        "never": [[], [], []],
    }
    assert isinstance(dataset[[1]]["f"], tio.Ragged)
    assert dataset.features["f"] == tio.VarLen("float32")


def test_a_key_that_turns_up_late_is_not_lost(tmp_path):
    path = write(
        tmp_path / "data", [example(i=ints(1), f=b"")] * 1024 + [example(f=floats(2), z=ints(3))]
    )
    assert plain(tio.TFRecordDataset(path)[-2:]) == {"f": [[], [2]], "i": [[1], []], "z": [[], [3]]}
    (batch,) = DataLoader(tio.TFRecordStream(path), 2000)
    assert plain(batch["z"])[-2:] == [[], [3]]
    assert plain(batch["f"])[-2:] == [[], [2]]
    assert tio.infer_features(path) == {
        "f": tio.VarLen("float32"),
        "i": tio.VarLen("int64"),
        "z": tio.VarLen("int64"),
    }
    assert tio.infer_features(path, limit=5)["i"] == tio.Fixed("int64")


def test_a_key_may_change_its_kind(tmp_path):
    path = write(tmp_path / "data", [example(x=ints(1)), example(x=strings(b"a")), b""])
    assert plain(tio.TFRecordDataset(path)[:]) == {"x": [[1], [b"a"], []]}
    with pytest.raises(tio.FeatureError, match=r"record 1 .*bytes_list and as int64_list"):
        tio.infer_features(path)


@pytest.mark.parametrize("payload", [b"plain text", b"\x18\x05\x22\x03abc"])
def test_other_payloads_are_not_passed_off_as_empty(tmp_path, payload):
    path = write(tmp_path / "data", [payload])
    for read in (lambda: tio.TFRecordDataset(path)[0], lambda: tio.infer_features(path)):
        with pytest.raises(tio.FeatureError, match="features=bytes"):
            read()


def test_inferred_specs_are_the_tightest_that_hold():
    found = tio.infer_features(FIXTURES / "specs-gzip.tfrecord")
    expected = {
        "int": tio.Fixed("int64"),
        "matrix": tio.Fixed("float32", (6,)),
        "optional": tio.VarLen("int64"),
        "words": tio.VarLen(str),
        "raw": tio.Fixed(bytes),
        "jpeg": tio.Image(),
        "gray": tio.Image("L"),
        "png": tio.Image("RGBA"),
        "deep": tio.Image("I;16"),
        "tensor/float16": tio.SerializedTensor("float16", (2, 3)),
        "steps": tio.FeatureList(tio.Fixed("float32", (2,))),
        "sets": tio.FeatureList(tio.VarLen("int64")),
    }
    assert {name: found[name] for name in expected} == expected
    assert len(tio.TFRecordDataset(FIXTURES / "specs.tfrecord", found)[:]["int"]) == 3
