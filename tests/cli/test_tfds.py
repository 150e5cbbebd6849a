import json
import shutil

import pytest

import torchrec_io as tio
from tests.support import FIXTURES, example, ints, numbered, write

TFDS = FIXTURES / "tfds"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TFDS / "splits", tmp_path / "d") / "1.0.0"


def lengths(folder, split):
    splits = json.loads((folder / "dataset_info.json").read_text())["splits"]
    return [int(n) for each in splits if each["name"] == split for n in each["shardLengths"]]


@pytest.mark.parametrize("name", sorted(path.name for path in TFDS.iterdir()))
def test_the_code_that_inspect_prints_runs_and_gives_its_shapes(run, name):
    report, names = run("inspect", TFDS / name, "--json")["tfds"], {"tio": tio}
    exec("\n".join(report["code"]), names)
    assert ("steps" in names) == (name == "rlds")
    for feature in report["features"]:
        value = names.get("dataset", names.get("episodes"))[0]
        for part in feature["name"].split("/"):
            value = value[part]
        if hasattr(value, "shape") and value.numel() and feature["dtype"]:
            assert str(value.dtype) == f"torch.{feature['dtype']}"
            assert all(n in (None, m) for n, m in zip(feature["shape"], value.shape, strict=True))


def test_inspect_shows_splits_and_what_is_missing(run, folder):
    next(folder.glob("*-train*-00001-*")).unlink()
    out = run("inspect", "d")
    assert f"train  {sum(lengths(folder, 'train'))}" in out and "3 (1 missing)" in out
    assert "from_tfds('d', 'test')" in out
    assert run("inspect", "d", "--split", "test[:2]", "--json")["records"] == 2


def test_inspect_takes_a_folder_that_has_only_metadata(run, folder):
    for shard in folder.glob("*.tfrecord*"):
        shard.unlink()
    assert "3 (3 missing)" in run("inspect", "d")
    assert "0 files, 0 sound records, 6 damaged places" in run("verify", "d", "--decode", status=1)


@pytest.mark.parametrize("given", ["d", "d/1.0.0"])
def test_verify_checks_counts_and_missing_shards(run, folder, given):
    assert "no damage" in run("verify", given)
    short, gone, _ = sorted(folder.glob("*-train*"))
    write(short, list(tio.TFRecordStream(short, bytes))[:-1])
    gone.unlink()
    write(folder / "stray", [b""])
    out, count = run("verify", given, status=1), lengths(folder, "train")[0]
    assert f"{short.name} has {count - 1} records, but dataset_info.json says {count}" in out
    assert f"{gone.name} is missing" in out and "stray is in no split" in out
    assert "3 files" in run("verify", given, "--split", "test")


def test_broken_metadata_fails_verify_but_lets_the_records_be_seen(run, folder):
    (folder / "dataset_info.json").write_text("{")
    assert "is broken" in run("verify", folder, status=1)
    assert "record 0" in run("head", folder)
    (folder / "features.json").unlink()  # Now it is some other tool's file.
    assert "no damage" in run("verify", folder)


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_head_jumps_to_a_record(run, tmp_path, compression, is_indexed):
    numbered(tmp_path / "d", [3, 0, 4], compression)
    if is_indexed:
        run("index", "d")
    for at in range(7):
        found = run("head", "d", "--at", at, "-n", 2, "--json")
        assert [each["features"]["id"]["values"][0] for each in found] == [at, at + 1][: 7 - at]
    assert (found[0]["file"], found[0]["record"]) == ("d/part-00002", 3)
    assert "no record 9: the files have 7" in run("head", "d", "--at", 9, status=2)


def test_head_counts_within_a_split_as_from_tfds_does(run, folder):
    split = "test[1:]+train[10%:]"
    dataset = tio.TFRecordDataset.from_tfds(folder, split, features={"at": tio.Origin()})
    for at in (0, len(dataset) // 2, len(dataset) - 1):
        file, record = dataset[at]["at"].tolist()
        found = run("head", "d", "--split", split, "--at", at, "--json")[0]
        assert (folder.parent.parent / found["file"]).samefile(dataset.files[file])
        assert found["record"] == record


def test_a_plain_folder_has_no_splits(run, tmp_path):
    write(tmp_path / "d/a", [example(id=ints(1))])
    assert "has no dataset_info.json" in run("head", "d", "--split", "train", status=2)


def test_all_passes_over_a_split_without_shards(run, folder):
    info = json.loads((folder / "dataset_info.json").read_text())
    total = sum(lengths(folder, "train") + lengths(folder, "test"))
    info["splits"].insert(0, {"name": "empty"})
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert len(tio.TFRecordDataset.from_tfds(folder, "all")) == total
    assert run("inspect", folder, "--split", "all", "--json")["records"] == total


@pytest.mark.parametrize("size", ["numBytes", "numShards"])
def test_all_refuses_a_split_that_has_data_but_lists_no_shards(folder, size):
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"].append({"name": "unlisted", size: "3"})
    (folder / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(tio.TFRecordError, match="'unlisted' has no shardLengths"):
        tio.TFRecordDataset.from_tfds(folder, "all")


@pytest.mark.parametrize(("options", "count"), [([], 6), (["--split", "test"], 3)])
def test_index_takes_a_data_sets_folder(run, folder, options, count):
    paths = run("index", folder.parent, *options, "--json")["indexes"]
    assert paths == sorted(map(str, (folder / ".torchrec_io").iterdir()))
    assert len(paths) == count
