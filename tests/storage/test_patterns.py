import os
import re

import pytest

import torchrec_io as tio
from tests.support import write


def touch(folder, *names):
    for name in names:
        write(folder / name, [name.encode()])


def found(files):
    return [payload.decode() for payload in tio.TFRecordStream(files, bytes)]


def test_a_pattern_is_sorted_and_a_list_keeps_its_order(tmp_path):
    touch(tmp_path, "b", "a", "c1", "c0")
    assert found(tmp_path) == found(tmp_path / "*") == ["a", "b", "c0", "c1"]
    assert found([tmp_path / "b", f"{tmp_path}/c?", f"file://{tmp_path}/a"]) == [
        "b",
        "c0",
        "c1",
        "a",
    ]


def test_sidecars_hidden_files_and_folders_are_passed_over(tmp_path):
    sidecars = [f"x.{s}" for s in ("json", "idx", "index", "spec", "txt", "md", "pbtxt", "csv")]
    touch(tmp_path, "x", ".x", "_SUCCESS", "x.d/inner", *sidecars)
    assert found(tmp_path) == found(tmp_path / "x*") == ["x"]
    assert found(tmp_path / "x.spec") == ["x.spec"]


def test_a_damaged_shard_or_broken_link_is_never_passed_over(tmp_path):
    touch(tmp_path, "a")
    (tmp_path / "b").write_bytes(b"\x93" * 30)
    with pytest.raises(tio.CorruptRecordError, match="/b, record 0"):
        found(tmp_path)
    (tmp_path / "c").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="link"):
        found(tmp_path)


def test_wildcards_reach_into_folders(tmp_path):
    touch(tmp_path, "x/a.rec", "y/z/b.rec", "c.rec", ".hidden/d.rec")
    assert found(tmp_path / "*/*.rec") == ["x/a.rec"]
    assert found(tmp_path / "**/*.rec") == ["c.rec", "x/a.rec", "y/z/b.rec"]
    assert found(tmp_path / "[xy]" / "a.rec") == ["x/a.rec"]


@pytest.mark.parametrize("name", ["my data", "run[1]", "données 数据", "a@2", "100%"])
def test_odd_characters_in_a_path_are_literal(tmp_path, name):
    touch(tmp_path / name, name)
    tio.build_index(tmp_path / name)
    for files in (tmp_path / name, tmp_path / name / name, tmp_path / name / "*"):
        assert tio.TFRecordDataset(files, bytes)[0] == name.encode()


def test_name_at_count_needs_every_shard(tmp_path):
    names = ["t-00000-of-00002", "t-00001-of-00002"]
    touch(tmp_path, *names, "u-00000-of-00001.gz", "v-00000-of-00002")
    assert found(tmp_path / "t@2") == names
    assert found(tmp_path / "u@1.gz") == ["u-00000-of-00001.gz"]
    with pytest.raises(FileNotFoundError, match="v-00001-of-00002"):
        found(tmp_path / "v@2")


def test_a_gap_or_a_leftover_set_is_a_warning(tmp_path):
    touch(tmp_path, "t-00000-of-00003", "t-00002-of-00003", "u-00000-of-00001")
    with pytest.warns(UserWarning, match="2 of 3 shards.*t-00001-of-00003"):
        found(tmp_path)
    touch(tmp_path, "u-00000-of-00002", "u-00001-of-00002")
    with pytest.warns(UserWarning, match="sets of 1 and of 2"):
        found(tmp_path / "u-*")


NUMBERINGS = [
    "cars_{:05}-of-00011.tfrecord",
    "cars.tfrecord-{:03}-of-011",
    "v2.{}_of_11.rec",
    "cars{:02}of11",
    "{:05}-of-00011",
    "part-r-{:05}",
    "v2_{}.tfrecord.gz",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_a_missing_shard_is_named_under_any_numbering(tmp_path, numbering, first):
    names = [numbering.format(first + n) for n in range(11)]
    touch(tmp_path, *names)
    assert found(tmp_path) == sorted(names)
    (tmp_path / names[4]).unlink()
    for files in (tmp_path, tmp_path / "*"):
        with pytest.warns(UserWarning, match=re.escape(f"/{names[4]}")) as caught:
            assert len(found(files)) == 10
        assert len(caught) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("t_0-of-3 t_1-of-3", r"2 of 3 shards.*t_2-of-3\.$"),
        ("t_0-of-2 t_2-of-2", r"2 of 3 shards.*t_1-of-2\.$"),
        ("t-0-of-3-9f.rec t-2-of-3-c1.rec", r"2 of 3 shards.*t-1-of-3\*"),
        ("t-0-of-2.x t-0-of-2.y t-1-of-2.x", r"1 of 2 shards.*t-1-of-2\.y"),
        ("t_0-of-1 t_0-of-2 t_1-of-2", "sets of 1 and of 2"),
        ("t.rec t_0-of-1.rec", r"t\.rec lies beside"),
    ],
)
def test_a_count_in_the_names_shows_what_is_wrong_with_a_set(tmp_path, names, message):
    touch(tmp_path, *names.split())
    with pytest.warns(UserWarning, match=message) as caught:
        found(tmp_path)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names",
    [
        "t-00000-of-00002-9f.rec t-00001-of-00002-c1.rec",
        "t_0-of-1 t_1-of-1",
        "size_128 size_256 size_512",
        "from_0 from_1000 from_2000",
        "from_0 from_2 from_4",
        "log-2024-03-01 log-2024-03-02 log-2024-03-04",
        "part-00000-7e1f-c000.rec part-00002-7e1f-c000.rec",  # Spark skips empty partitions.
    ],
)
def test_numbers_that_show_no_missing_shard_give_no_warning(tmp_path, names):
    touch(tmp_path, *names.split())
    assert found(tmp_path) == names.split()


@pytest.mark.filterwarnings("error")
def test_a_pattern_may_leave_out_a_fold(tmp_path):
    touch(tmp_path, "fold0", "fold1", "fold2", "fold3")
    assert found(tmp_path / "fold[!1]") == ["fold0", "fold2", "fold3"]


@pytest.mark.parametrize("files", ["nothing", "nothing*", "no/where/*", ".", "", []])
def test_no_match_is_an_error(tmp_path, monkeypatch, files):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError):
        found(files)


def test_a_pipe_is_refused_rather_than_read_as_empty(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="regular files"):
        found(tmp_path / "pipe")


def test_a_relative_path_survives_chdir(tmp_path, monkeypatch):
    touch(tmp_path, "a")
    monkeypatch.chdir(tmp_path)
    dataset = tio.TFRecordDataset("a", bytes)
    monkeypatch.chdir("/")
    assert dataset[0] == b"a"


def test_a_set_is_sorted_and_a_glob_gives_each_file_once(tmp_path):
    names = ["a/a/x", *"bcdefgh"]
    touch(tmp_path, *names)
    (tmp_path / "latest").symlink_to(".")
    assert found({tmp_path / name for name in names}) == found(tmp_path / "**") == names
    assert found(tmp_path / "**/a/**/x") == ["a/a/x"]
