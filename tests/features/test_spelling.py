import shutil
import warnings

import pytest

import torchrec_io as tio
from tests.support import FIXTURES, example, ints, write
from torchrec_io.codec import messages

pytestmark = pytest.mark.filterwarnings("error")
INTS = tio.VarLen("int64")
STEPS = tio.FeatureList(tio.Fixed("int64"))
RLDS = FIXTURES / "tfds/rlds"


@pytest.fixture
def path(tmp_path):
    names = ["tokens", "image/object/class/label", "camera_1", "box/xmin"]
    features = dict.fromkeys(names, ints(1)) | {"token": ints()}
    return write(tmp_path / "a", [example(features, {"moves": [ints(1)]})] * 300)


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("tokenz", INTS, '"tokenz", so it reads as empty.*record .* has "token'),
        ("Tokens", tio.Fixed("int64", default=0), "reads as its default"),
        ("image/objects/class/label", INTS, 'has "image/object/class/label"'),
        ("label", INTS, 'has "image/object/class/label"'),
        ("camera1", INTS, 'has "camera_1"'),
        ("movse", STEPS, 'has "moves"'),
        ("moves", INTS, "a feature list of that name. Read it with FeatureList"),
        ("tokens", STEPS, "a plain feature of that name. Read it with VarLen"),
    ],
)
@pytest.mark.parametrize("make", [tio.TFRecordDataset, tio.TFRecordStream])
def test_a_misspelt_optional_feature_warns_once(path, make, name, spec, message):
    loader = tio.Loader(make(path, {name: spec}), 50)
    with pytest.warns(UserWarning, match=message) as caught:
        warnings.simplefilter("always")
        assert len([*loader, *loader]) == 12
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["camera_2", "box/ymin", "image/object/class/text", "token", "x"])
def test_a_feature_that_is_merely_absent_or_empty_does_not_warn(path, name):
    assert len(tio.TFRecordDataset(path, {name: INTS})[0][name]) == 0


def test_a_near_match_that_is_asked_for_too_does_not_warn(path):
    assert len(tio.TFRecordDataset(path, {"camera1": INTS, "camera_1": INTS})[0]["camera1"]) == 0


@pytest.mark.parametrize(("name", "looks"), [("tokens", 0), ("absent", 128)])
def test_looking_ends_soon(path, monkeypatch, name, looks):
    pytest.importorskip("torchrec_io.codec._native")
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "native")
    dataset, entries, calls = tio.TFRecordDataset(path, {name: INTS}), messages.entries, []
    monkeypatch.setattr(messages, "entries", lambda *a: calls.append(1) or entries(*a))
    assert len(list(tio.Loader(dataset, 50, threads=0))) == 6 and len(calls) == looks


@pytest.mark.parametrize("select", [None, ["steps/action"]])
@pytest.mark.parametrize(
    "features",
    [
        {"steps/actoin": tio.VarLen("float32")},
        {"action": tio.VarLen("float32")},
        {"STEPS/ACTION": tio.VarLen("float32")},
        {"mine": tio.VarLen("float32", key="steps/actions")},
        {"steps": {"actions": tio.Fixed("float32", default=0)}},
    ],
)
def test_a_misspelt_name_in_from_tfds_is_an_error(features, select):
    with pytest.raises(ValueError, match='Did you mean "steps/action"'):
        tio.TFRecordDataset.from_tfds(RLDS, "train", select=select, features=features)


def test_from_tfds_still_takes_new_names_for_what_is_there_or_optional(tmp_path):
    folder = shutil.copytree(FIXTURES / "tfds/splits/1.0.0", tmp_path / "d")
    for shard in folder.glob("*-test.*"):
        payloads = [p + example(extra=ints(7)) for p in tio.TFRecordStream(shard, bytes)]
        write(shard, payloads)
    features = {
        "extra": tio.Fixed("int64"),
        "again": tio.Fixed("int64", key="extra"),
        "absent": tio.Fixed("int64", default=3),
    }
    sample = tio.TFRecordDataset.from_tfds(folder, "test", features=features)[0]
    assert [sample[name] for name in features] == [7, 7, 3]
    with pytest.raises(ValueError, match='features= names no feature: "absent"'):
        tio.TFRecordDataset.from_tfds(folder, "test", features={"absent": INTS})
