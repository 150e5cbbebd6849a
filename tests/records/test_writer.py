"""The writer loses nothing: not to threads, forks, full disks or interrupted renames."""

import os
import pickle
import stat
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import torchrec_io as tio
from tests.support import ID, ids, python

OLD, NEW = list(range(6)), list(range(100, 106))


def put(path, numbers, **options):
    with tio.TFRecordWriter(path, ID, **options) as writer:
        for n in numbers:
            writer.write({"id": n})


def read(files):
    return ids(tio.TFRecordStream(files, ID))


@pytest.mark.parametrize("compression", [None, "GZIP"])
def test_threads_may_share_a_writer(tmp_path, compression):
    payloads, interval = [os.urandom(9000) for _ in range(600)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with (
            tio.TFRecordWriter(tmp_path / "t", compression=compression, shard_size=100) as writer,
            ThreadPoolExecutor(4) as pool,
        ):
            list(pool.map(writer.write, payloads))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(tio.TFRecordStream(tmp_path / "t@6", bytes)) == sorted(payloads)


def test_threads_that_replace_one_set_do_not_mix_their_shards(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: put(tmp_path / "t", [n] * 20, shard_size=1), range(8)))
    assert len(set(read(tmp_path))) == 1 and len(os.listdir(tmp_path)) == 20


def test_a_forked_copy_is_refused_and_leaves_the_files_alone(tmp_path):
    script = """import os, torchrec_io as tio
with tio.TFRecordWriter("t") as writer:
    writer.write(b"before")
    if not os.fork():
        writer.write(b"child")  # Raises, leaves the block, and exits as Python does.
    os.wait()
    writer.write(b"after")"""
    errors = python("-c", script, cwd=tmp_path).stderr
    assert "RuntimeError" in errors and "a path of its own" in errors
    assert "Another process's records were left out" in errors and "never closed" not in errors
    assert list(tio.TFRecordStream(tmp_path, bytes)) == [b"before", b"after"]


def test_a_writer_cannot_be_sent_to_a_pool(tmp_path):
    with tio.TFRecordWriter(tmp_path / "t") as writer, pytest.raises(TypeError, match="its own"):
        pickle.dumps(writer.write)


def test_a_failed_write_fails_the_block_even_if_it_was_caught(tmp_path, monkeypatch):
    put(tmp_path / "t", OLD)

    def full(descriptor):
        raise OSError("No space left on device")

    with (
        pytest.raises(OSError, match=r"was not written.*No space left"),
        tio.TFRecordWriter(tmp_path / "t", ID, shard_size=2) as writer,
        monkeypatch.context() as patch,
    ):
        patch.setattr(os, "fsync", full)
        for n in NEW:
            with suppress(OSError):
                writer.write({"id": n})
    assert os.listdir(tmp_path) == ["t"] and read(tmp_path) == OLD


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("step", range(7))
def test_an_interrupt_at_any_rename_leaves_one_whole_set(tmp_path, monkeypatch, step, is_done):
    put(tmp_path / "t", OLD, shard_size=2)
    names, replace, calls = sorted(os.listdir(tmp_path)), os.replace, iter(range(99))

    def interrupted(source, destination):
        is_due = next(calls) == step
        if is_done or not is_due:
            replace(source, destination)
        if is_due:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        put(tmp_path / "t", NEW, shard_size=2)
    assert sorted(os.listdir(tmp_path)) == names
    assert read(tmp_path) == (NEW if is_done and step == 6 else OLD)


def test_no_state_that_a_kill_could_leave_reads_as_a_mix(tmp_path, monkeypatch):
    put(tmp_path / "t", OLD, shard_size=2)
    replace, seen = os.replace, []

    def watched(source, destination):
        replace(source, destination)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                seen.append(ids(tio.TFRecordStream(tmp_path, ID, on_error="skip")))
            except tio.CorruptRecordError as error:
                seen.append("write the shards again" in str(error))

    monkeypatch.setattr(os, "replace", watched)
    put(tmp_path / "t", NEW, shard_size=2)
    assert seen[-1] == NEW and set(seen[1:-1]) == {True}
    assert set(seen[0]) < set(OLD)


@pytest.mark.parametrize(
    ("before", "after", "left", "advice"),
    [(2, 3, "t-00000-of-00003 and 2 more", "t@2"), (None, 3, "t", "t@2"), (6, None, "t-0.*1", "t")],
)
def test_an_older_set_under_other_names_is_kept_and_named(tmp_path, before, after, left, advice):
    put(tmp_path / "t", OLD, shard_size=before)
    names = set(os.listdir(tmp_path))
    with pytest.warns(UserWarning, match=f'holds {left} from.*read "{tmp_path}/{advice}"'):
        put(tmp_path / "t", NEW, shard_size=after)
    assert names < set(os.listdir(tmp_path)) and read(tmp_path / advice) == NEW


@pytest.mark.parametrize(("name", "shard_size"), [("t", None), ("t-00001-of-00002", 3)])
def test_a_link_is_written_through_and_permissions_are_kept(tmp_path, name, shard_size):
    put(tmp_path / "disk/real", [7])
    (tmp_path / "disk/real").chmod(0o600)
    (tmp_path / name).symlink_to("disk/real")
    put(tmp_path / "t", NEW, shard_size=shard_size)
    assert (tmp_path / name).is_symlink() and os.listdir(tmp_path / "disk") == ["real"]
    assert read(tmp_path / "disk") == NEW[shard_size:]
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


@pytest.mark.parametrize(("name", "shard_size"), [("t", None), ("t-00001-of-00002", 3)])
def test_a_pipe_is_not_replaced(tmp_path, name, shard_size):
    os.mkfifo(tmp_path / name)
    with pytest.raises(OSError, match="a pipe or a device"):
        put(tmp_path / "t", NEW, shard_size=shard_size)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).is_fifo()
