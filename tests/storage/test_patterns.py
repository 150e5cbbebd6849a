import os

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
