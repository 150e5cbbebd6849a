import json
import shutil
import zlib

import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.features.expected import describe
from tests.support import FIXTURES, example, ids, ints, plain, strings, write
from torchrec_io.features.image import Image
from torchrec_io.records.scanner import Scanner

TFDS = FIXTURES / "tfds"
BOTH = pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
IMAGES = {"rgb", "any", "gray", "deep", "depth", "video", "images", "image"}


def channels_last(value, name=""):
    if isinstance(value, dict):
        return {key: channels_last(item, key) for key, item in value.items()}
    return value.movedim(-3, -1) if name in IMAGES and torch.is_tensor(value) else value


def check_against_tfds(folder, kind=tio.TFRecordDataset):
    samples = [channels_last(dict(sample)) for sample in kind.from_tfds(folder, "train")]
    assert describe(samples) == json.loads((folder / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(TFDS / name, tmp_path / "my [data] é") / "1.0.0"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@BOTH
@pytest.mark.parametrize("name", sorted({path.name for path in TFDS.iterdir()} - {"splits"}))
def test_each_feature_type_reads_as_tfds_reads_it(engine, kind, name):
    check_against_tfds(TFDS / name, kind)
    if name != "image":  # Its images differ in size.
        assert len(list(DataLoader(kind.from_tfds(TFDS / name, "train"), 2))) == 2


@BOTH
def test_slices_choose_the_records_that_tfds_chooses(kind):
    for split, expected in json.loads((TFDS / "splits/expected.json").read_text()).items():
        dataset = kind.from_tfds(TFDS / "splits", split)
        assert ids(dataset) == list(map(int, expected.split())), split
        assert len(dataset) == len(expected.split())


def test_a_stream_shards_over_ranks_without_a_scan(cache, monkeypatch):
    expected = json.loads((TFDS / "splits/expected.json").read_text())["train[5:-3]"]
    with monkeypatch.context() as patch:
        patch.delattr(Scanner, "skip")
        streams = [
            tio.TFRecordStream.from_tfds(
                TFDS / "splits", "train[5:-3]", rank=rank, world_size=4, balance="none"
            )
            for rank in range(4)
        ]
    assert [i for stream in streams for i in ids(stream)] == list(map(int, expected.split()))
    assert not list(cache.iterdir())


def test_select_leaves_the_rest_undecoded(monkeypatch):
    monkeypatch.setattr(Image, "_decode_blobs", lambda *_: pytest.fail("It decoded an image."))
    select = ["steps/action", "steps/observation/state", "episode_metadata"]
    episode = tio.TFRecordDataset.from_tfds(TFDS / "rlds", "train", select=select)[0]
    assert set(episode["steps"]) == {"action", "observation"}
    assert set(episode["steps"]["observation"]) == {"state"}
    assert isinstance(episode["episode_metadata"]["path"], str)
    with pytest.raises(ValueError, match=r'steps/act".*steps/action'):
        tio.TFRecordDataset.from_tfds(TFDS / "rlds", "train", select=["steps/act"])


def test_a_spec_can_be_replaced():
    dataset = tio.TFRecordDataset.from_tfds(
        TFDS / "image", "train", features={"any": tio.Image(size=(2, 2))}
    )
    assert dataset[:]["any"].shape == (3, 3, 2, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_metadata_reads_the_same_with_a_bom_crlf_and_blank_lines(copy, encoding):
    folder = copy("label")
    for path in [*folder.glob("*.json"), *folder.glob("*.txt")]:
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n\r\n").encode(encoding))
    check_against_tfds(folder.parent)
    names = ["cat", "big dog", "émeu"]
    assert tio.TFRecordDataset.from_tfds(folder, "train").class_names == {
        "label": names,
        "inner/label": names,
    }


def old(name, content):
    return {"type": f"tensorflow_datasets.core.features.x.{name}", "content": content}


def test_the_old_dialect_reads_the_same(copy):
    folder = copy("translation")
    features = {
        "pair": old("Translation", {"languages": ["de", "en"]}),
        "many": old("TranslationVariableLanguages", {"languages": ["de", "fr"]}),
    }
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", features)))
    check_against_tfds(folder.parent)


def test_the_old_dialect_has_sequences_and_boxes(copy):
    folder, box = copy("bbox"), old("BBoxFeature", {})
    item = old("FeaturesDict", {"box": box, "label": old("ClassLabel", {"num_classes": 3})})
    features = {"box": box, "objects": old("Sequence", {"feature": item, "length": None})}
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", features)))
    check_against_tfds(folder.parent)


def test_specs_are_inferred_without_features_json(copy):
    (copy_ := copy("rlds")).joinpath("features.json").unlink()
    with pytest.warns(UserWarning, match="inferred"):
        steps = tio.TFRecordDataset.from_tfds(copy_, "train")[0]["steps"]
    assert steps["observation"]["image"].shape == (len(steps["is_last"]), 3, 4, 5)


def test_an_unknown_feature_comes_as_stored_with_a_warning(copy):
    edit((folder := copy("scalar")) / "features.json", "scalar.Scalar", "custom.Mystery")
    with pytest.warns(UserWarning, match="comes as stored: Mystery"):
        dataset = tio.TFRecordDataset.from_tfds(folder, "train")
    assert sorted(value.ndim for value in dataset[0].values()) == [0, 1]


def test_the_latest_version_of_the_only_config_is_found(copy):
    root = copy("scalar").parent
    shutil.copytree(TFDS / "text/1.0.0", root / "1.10.0")
    shutil.copytree(TFDS / "audio/1.0.0", root / "1.9.0")
    assert set(tio.TFRecordDataset.from_tfds(root.parent, "train")[0]) == {"text"}
    shutil.copytree(root, root.parent / "other")
    with pytest.raises(ValueError, match="Choose one"):
        tio.TFRecordDataset.from_tfds(root.parent, "train")


@BOTH
@pytest.mark.parametrize(
    ("file", "old_text", "new_text", "message"),
    [
        ("features.json", "{", "[", r"features.json is broken"),
        ("features.json", '"dtype"', '"dtipe"', r"features.json is broken: it lacks 'dtype'"),
        ("dataset_info.json", '"3"', '"4"', "has 3 records, but shardLengths"),
        ("dataset_info.json", '"3"', '"2"', "records, but shardLengths .* says 2"),
        ("dataset_info.json", '"3"', '"0"', "records, but shardLengths .* says 0"),
        ("dataset_info.json", '"3"', '"many"', "dataset_info.json is broken"),
        ("dataset_info.json", '"tfrecord"', '"array_record"', "ArrayRecord"),
    ],
)
def test_broken_metadata_names_the_cause(copy, kind, file, old_text, new_text, message):
    edit((folder := copy("scalar")) / file, old_text, new_text)
    with pytest.raises(tio.TFRecordError, match=message):
        list(kind.from_tfds(folder, "train"))


def test_a_stream_notices_damage_after_the_last_counted_record(copy):
    (shard,) = (folder := copy("scalar")).glob("*.tfrecord*")
    shard.write_bytes(shard.read_bytes() + b"\xff" * 40)
    with pytest.raises(tio.CorruptRecordError, match=r"record 3 .* header fails its checksum"):
        list(tio.TFRecordStream.from_tfds(folder, "train"))
    with pytest.warns(UserWarning, match=r"Skipped: .* record 3 ") as warned:
        assert len(list(tio.TFRecordStream.from_tfds(folder, "train", on_error="skip"))) == 3
    assert len(warned) == 1


def test_a_bad_split_or_missing_shard_names_the_cause(copy):
    folder = copy("splits")
    for split, message in [
        ("valid", "no split 'valid'.*train"),
        ("train[:51]", "past its 50"),
        ("train[a]", "Examples"),
    ]:
        with pytest.raises(ValueError, match=message):
            tio.TFRecordDataset.from_tfds(folder, split)
    (folder / "splits-train.tfrecord-00001-of-00003").unlink()
    with pytest.raises(FileNotFoundError, match=r"missing: .*00001-of-00003"):
        tio.TFRecordStream.from_tfds(folder, "train")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        tio.TFRecordStream.from_tfds(folder / "nowhere", "train")


def test_inflating_and_nesting_are_limited(copy):
    folder = copy("scalar")
    tensor = old("Tensor", {"shape": [None], "dtype": "uint8", "encoding": "zlib"})
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", {"x": tensor})))
    write(
        next(folder.glob("*.tfrecord*")),
        [example(x=strings(zlib.compress(bytes(5000))), y=ints())] * 3,
    )
    assert plain(tio.TFRecordDataset.from_tfds(folder, "train")[0]["x"]) == plain(torch.zeros(5000))
    with pytest.raises(tio.FeatureError, match="max_inflated_bytes"):
        tio.TFRecordDataset.from_tfds(folder, "train", max_inflated_bytes=4999)[0]
    for _ in range(70):
        tensor = old("FeaturesDict", {"x": tensor})
    (folder / "features.json").write_text(json.dumps(tensor))
    with pytest.raises(tio.TFRecordError, match="nest more than 64"):
        tio.TFRecordDataset.from_tfds(folder, "train")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_class_names_may_end_their_lines_in_any_way(tmp_path, newline):
    folder = shutil.copytree(FIXTURES / "tfds/label/1.0.0", tmp_path / "d")
    (folder / "label.labels.txt").write_bytes(newline.join(["a", "b\x85c", "d"]).encode())
    assert tio.TFRecordDataset.from_tfds(folder, "train").class_names["label"] == [
        "a",
        "b\x85c",
        "d",
    ]


@pytest.mark.parametrize(
    ("content", "message"), [(b"name\na\nb\nc", "4 names for 3"), (b"a\nb\ncaf\xe9", "not UTF-8")]
)
def test_doubtful_class_names_are_a_warning(tmp_path, content, message):
    folder = shutil.copytree(FIXTURES / "tfds/label/1.0.0", tmp_path / "d")
    (folder / "label.labels.txt").write_bytes(content)
    with pytest.warns(UserWarning, match=message):
        tio.TFRecordDataset.from_tfds(folder, "train")
