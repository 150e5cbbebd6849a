"""Folders as tools leave them: each record is read once, or a message names the file."""

import gzip
import re

import pytest

import torchrec_io as tio
from tests.storage.test_patterns import found, touch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "ending", [".tmp", "_.gstmp", "._COPYING_", ".part", ".crdownload", ".0a1b2c3d.partial", "~"]
)
def test_a_temporary_copy_is_passed_over_and_named(tmp_path, ending):
    touch(tmp_path, "a.tfrecord", f"a.tfrecord{ending}")
    for files in (tmp_path, tmp_path / "a*", tmp_path / "**"):
        with pytest.warns(UserWarning, match=re.escape(f"a.tfrecord{ending} is passed over")):
            assert found(files) == ["a.tfrecord"]
    assert found(tmp_path / f"a.tfrecord{ending}") == [f"a.tfrecord{ending}"]


def test_an_unfinished_download_is_never_passed_over(tmp_path):
    touch(tmp_path, "a", "b.part")
    with pytest.warns(UserWarning, match="b.part is named as an unfinished download"):
        assert found(tmp_path) == ["a", "b.part"]
    (tmp_path / "b.part").write_bytes((tmp_path / "b.part").read_bytes()[:-1])
    with pytest.warns(UserWarning), pytest.raises(tio.CorruptRecordError, match=r"b\.part"):
        found(tmp_path)


@pytest.mark.parametrize(
    "name", ["a (1).rec", "a copy.rec", "a.rec.1", "a.rec.6eF5b5da", "a.rec.gz"]
)
def test_what_may_be_a_copy_is_named(tmp_path, name):
    touch(tmp_path, "a.rec")
    content = (tmp_path / "a.rec").read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    with pytest.warns(UserWarning, match=re.escape(f"{name} seems to be a copy of")):
        assert found(tmp_path) == ["a.rec"] * 2


def test_a_numbered_ending_alone_makes_no_copy(tmp_path):
    touch(tmp_path, "a", "a.1", "b.old")
    assert found(tmp_path) == ["a", "a.1", "b.old"]


def test_bookkeeping_and_metadata_are_passed_over(tmp_path):
    others = ["_metadata", "_spark_metadata/0", "_delta_log/0", "__MACOSX/a", "MD5SUMS", "a.tfidx"]
    touch(tmp_path, "_a", "a", "a.pb", "schema.pb", "mean.npy", "contact-sheet.png", *others)
    (tmp_path / "_temporary/0").mkdir(parents=True)
    assert found(tmp_path) == found(tmp_path / "**") == ["_a", "a", "a.pb"]


@pytest.mark.parametrize("folder", ["_temporary/0/try_1", "beam-temp-a-1f", "1.0.0.incompleteX2"])
def test_an_unfinished_job_is_passed_over_and_named(tmp_path, folder):
    touch(tmp_path, "a.rec", f"{folder}/a.rec")
    for files in (tmp_path, tmp_path / "**/*.rec"):
        with pytest.warns(UserWarning, match=f"{folder}/a.rec is passed over"):
            assert found(files) == ["a.rec"]
    assert found(tmp_path / folder) == [f"{folder}/a.rec"]


def test_a_file_with_several_names_is_read_once_under_its_own(tmp_path):
    touch(tmp_path, "x/b", "x/c")
    (tmp_path / "x/a").symlink_to("c")
    (tmp_path / "latest").symlink_to("x")
    for files in ("x", "*/*", "**"):
        assert tio.TFRecordDataset(tmp_path / files, bytes).files == [
            f"{tmp_path}/x/{name}" for name in "bc"
        ]
    assert found([tmp_path / "x/a", tmp_path / "x/c"]) == ["x/c"] * 2


def test_equal_shards_of_one_set_may_link_to_one_file(tmp_path):
    touch(tmp_path, ".blob")
    for n in range(2):
        (tmp_path / f"t-0000{n}-of-00002").symlink_to(".blob")
    assert found(tmp_path) == [".blob"] * 2


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    touch(tmp_path, "data/day=1/a", "disk/b", "outside")
    (tmp_path / "data/day=2").symlink_to("../disk")
    (tmp_path / "disk/back").symlink_to("../data")
    (tmp_path / "data/up").symlink_to("..")
    assert found(tmp_path / "data/**") == ["data/day=1/a", "disk/b"]


def test_partitions_are_read_at_any_depth(tmp_path):
    names = ["_k=2/a", "y=1/m=1/a", "y=1/m=2/a"]
    touch(tmp_path, *names, "_SUCCESS", "y=1/_SUCCESS")
    assert found(tmp_path) == names


@pytest.mark.parametrize("inner", ["day=2/b", "more/b.tfrecord"])
def test_a_folder_of_shards_that_is_not_read_is_named(tmp_path, inner):
    touch(tmp_path, "a", inner)
    with pytest.warns(UserWarning, match=f"{inner.split('/')[0]} is a folder") as caught:
        assert found(tmp_path) == ["a"]
    with_them, without = re.findall(r'"(.*?)"', str(caught[0].message))
    assert (found(with_them), found(without)) == (["a", inner], ["a"])


def test_a_folder_of_folders_says_how_to_read_them(tmp_path):
    touch(tmp_path, "x/a", "y/z/b")
    with pytest.raises(FileNotFoundError) as caught:
        found(tmp_path)
    assert found(re.findall(r'"(.*?)"', str(caught.value))[0]) == ["x/a", "y/z/b"]


def test_one_file_beside_a_set_of_its_name_is_a_warning(tmp_path):
    touch(tmp_path, "t", "t-00000-of-00001")
    with pytest.warns(UserWarning, match="t lies beside the shards"):
        found(tmp_path)
