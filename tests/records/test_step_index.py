import multiprocessing
import os
import pickle
import shutil
import signal
import struct
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchrec_io as tio
from tests.codec.test_engines import mutated
from tests.codec.test_engines import payloads as odd_payloads
from tests.data.steps.episodes import (
    FEATURES,
    SMALL,
    cut,
    episode,
    payload,
    pixels,
    png,
    shards,
    unbatched,
)
from tests.storage.servers import serve
from tests.support import (
    COMPRESS,
    entries,
    example,
    field,
    flip,
    floats,
    ints,
    plain,
    strings,
    varint,
    write,
)
from torchrec_io import codec
from torchrec_io.cli import main
from torchrec_io.records.index import find
from torchrec_io.records.scanner import Scanner

LENGTHS = [4, 0, 3, 5]
WINDOWS = {"steps/image": [-1, 0], "steps/action": range(3)}
EXPECTED = cut([episode(e, n) for e, n in enumerate(LENGTHS)], WINDOWS)
FORK = multiprocessing.get_context("fork")


def steps_of(files, features=FEATURES, windows=WINDOWS, **options):
    return tio.Steps(tio.TFRecordDataset(files, features, **options), windows)


def read(files, **options):
    return unbatched(steps_of(files, **options)[:])


@pytest.fixture
def data(tmp_path):
    shards(tmp_path / "data", LENGTHS, per_shard=4)
    return tmp_path / "data"


@pytest.fixture
def forbid_scans(monkeypatch):
    return lambda: monkeypatch.delattr(Scanner, "take")


@pytest.mark.parametrize("kind", COMPRESS)
def test_one_index_in_the_cache_serves_any_specs_and_windows(tmp_path, kind, engine, forbid_scans):
    paths = shards(tmp_path, LENGTHS, kind)
    assert len(steps_of(tmp_path, {"steps/text": tio.VarLen(bytes)}, None)) == 12
    forbid_scans()
    assert read(tmp_path) == EXPECTED
    assert sorted(tmp_path.iterdir()) == paths


@pytest.mark.parametrize("kind", COMPRESS)
def test_a_prebuilt_index_travels_with_a_copy(tmp_path, kind, forbid_scans):
    shards(tmp_path / "here", LENGTHS, kind, per_shard=4)
    (built,) = tio.build_index(tmp_path / "here", steps=True)
    assert sorted(os.listdir(Path(built).parent)) == ["part-000.index", "part-000.steps"]
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    forbid_scans()
    assert read(tmp_path / "there") == EXPECTED
    assert tio.build_index(tmp_path / "here", steps=True) == [built]


def test_the_command_builds_into_a_folder(data, tmp_path, capsys, forbid_scans):
    assert main(["index", str(data), "--steps", "--directory", str(tmp_path / "indexes")]) == 0
    assert capsys.readouterr().out.strip().endswith(".steps")
    forbid_scans()
    assert read(data, index=tmp_path / "indexes") == EXPECTED
    with pytest.raises(ValueError, match="no DALI format"):
        tio.build_index(data, format="dali", steps=True)


@pytest.mark.parametrize("place", ["cache", "beside", "server"])
def test_an_index_is_stale_if_only_one_small_value_changed(tmp_path, place):
    def written(reward):
        middle = payload(1, 1, **{"steps/action": floats(reward, 0)})
        return write(tmp_path / "part", [payload(0, 5), middle, payload(2, 5)])

    path = written(1)
    steps_of(path) if place == "cache" else tio.build_index(path, steps=True)
    os.utime(written(2), (1, 1))
    with serve(tmp_path) as server:
        files = f"{server.url}/part" if place == "server" else path
        if place == "cache":
            steps = steps_of(files)
        else:
            with pytest.warns(UserWarning, match="out of date.*steps=True"):
                steps = steps_of(files)
        assert steps.column("steps/action")[5].tolist() == [2, 0]


@pytest.mark.parametrize("prebuilt", [False, True])
def test_a_remote_sample_fetches_only_its_frames(data, prebuilt, forbid_scans):
    if prebuilt:
        tio.build_index(data, steps=True)
        forbid_scans()
    with serve(data) as server:
        assert read(f"{server.url}/part-000") == EXPECTED
        steps = steps_of(f"{server.url}/part-000")
        server.requests.clear()
        assert plain(steps[9]) == EXPECTED[9]
    first_frame = (data / "part-000").read_bytes().index(png(pixels(3, 1)))
    assert server.requests == [("part-000", first_frame)]


def test_a_sample_reads_its_frames_and_little_else_in_few_calls(tmp_path, monkeypatch):
    frames = [bytes([t]) * 10_000 for t in range(200)]
    record = example(
        frame=strings(*frames),
        action=floats(*range(1400)),
        embedding=floats(*range(512 * 200)),
        text=strings(*[b"pick it up" * 9] * 200),
    )
    path = write(tmp_path / "part", [record] * 3)
    (index,) = tio.build_index(path, steps=True)
    assert os.path.getsize(index) < 0.01 * path.stat().st_size
    features = {"frame": tio.VarLen(bytes), "action": tio.VarLen("float32", (7,))}
    steps = tio.Steps(tio.TFRecordDataset(path, features), {"action": range(16)}, group=None)
    assert len(pickle.dumps(steps)) < 1400 * 4 * 3 / 2  # It carries no copy of the actions.
    sizes, engine = [], codec.active()
    real = engine.read
    monkeypatch.setattr(engine, "read", lambda *a: sizes.append(a[0].sizes.sum()) or real(*a))
    assert steps[5::20]["frame"] == frames[5::20] * 3
    assert 300_000 < sum(sizes) < 330_000 and len(sizes) <= 6


def test_any_damage_to_the_index_is_healed(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(find, "_CHECKSUM_BUDGET", 0)  # As for indexes too large to check at once.
    monkeypatch.setattr("torchrec_io.storage.cache.pause", lambda seconds: None)
    path = write(tmp_path / "part", [payload(0, 2)])
    steps = steps_of(path)
    expected, (index,) = plain(steps[:]), cache.glob("*/steps")
    sound, healed = index.read_bytes(), 0
    for position in range(60, len(sound)):
        flip(index, position, 1)
        assert plain(steps[:]) == expected
        healed += index.read_bytes() == sound
        index.write_bytes(sound)
    assert healed > 0.9 * (len(sound) - 80)


def zero_episodes(index):
    """Put zeros over the four episodes' pieces, which follow 5 offsets and 4 CRCs."""
    with index.open("r+b") as file:
        file.seek(64 + 5 * 8 + 4 * 4)
        file.write(bytes(4 * 17))


HARMS = {
    "clear": lambda index: shutil.rmtree(index.parent),
    "flip": lambda index: flip(index, -5),
    "cut": lambda index: os.truncate(index, 300),
    "zeros": zero_episodes,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("budget", [0, 1 << 30], ids=["too large to check", "small"])
@pytest.mark.parametrize("is_running", [False, True])
def test_a_lost_or_damaged_index_is_built_again(data, cache, monkeypatch, harm, budget, is_running):
    monkeypatch.setattr(find, "_CHECKSUM_BUDGET", budget)
    steps, (index,) = steps_of(data), cache.glob("*/steps")
    sound = index.read_bytes()
    HARMS[harm](index)
    assert unbatched((steps if is_running else steps_of(data))[:]) == EXPECTED
    assert index.read_bytes() == sound


def test_a_damaged_prebuilt_index_gives_way_to_one_of_another_layout(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torchrec_io.records.index.scan._CHUNK_RECORDS", 1)
        index = Path(*tio.build_index(data, steps=True))
    monkeypatch.setattr(find, "_CHECKSUM_BUDGET", 0)
    steps, frame = steps_of(data), (data / "part-000").read_bytes().index(png(pixels(3, 1)))
    flip(index, index.read_bytes().index(struct.pack("<q", frame)), 1)
    damaged = index.read_bytes()
    with pytest.warns(UserWarning, match="damaged.*steps=True"):
        assert unbatched(steps[:]) == EXPECTED
    assert index.read_bytes() == damaged


def test_a_damaged_first_header_costs_only_the_first_episode(data, engine):
    flip(data / "part-000", 3)
    with pytest.warns(UserWarning, match="record 0 .* gives no steps"):
        assert read(data, on_error="replace") == EXPECTED[4:]


def test_racing_ranks_scan_once_and_a_killed_one_leaves_nothing(data, cache, tmp_path, monkeypatch):
    tio.TFRecordDataset(data)

    def killed():
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        steps_of(data)

    (process := FORK.Process(target=killed)).start()
    process.join()
    assert len(list(cache.glob("*/*.partial"))) == 1 and not list(cache.glob("*/steps"))

    start, barrier = Scanner.__init__, FORK.Barrier(3)

    def logged(*arguments):
        (tmp_path / f"scan-{os.getpid()}").touch()
        start(*arguments)

    def rank():
        barrier.wait()
        assert read(data) == EXPECTED

    monkeypatch.setattr(Scanner, "__init__", logged)
    processes = [FORK.Process(target=rank) for _ in range(3)]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0] * 3
    assert len(list(tmp_path.glob("scan-*"))) == 1 and not list(cache.glob("*/*.partial"))


@pytest.mark.parametrize("kind", [None, "GZIP"])
@pytest.mark.parametrize("features", [FEATURES, SMALL], ids=["frames", "only the index"])
def test_a_shard_that_changes_during_a_run_is_an_error(tmp_path, kind, features):
    steps = steps_of(shards(tmp_path, [3, 3], kind), features, None)
    shards(tmp_path, [3, 4], kind)
    with pytest.raises(tio.CorruptRecordError, match="has changed"):
        steps[0]


def test_a_record_that_is_no_example_is_named(tmp_path, engine):
    path = write(tmp_path / "part", [payload(0, 1), b"\xff\xd8\xff"])
    with pytest.raises(tio.FeatureError, match=r"record 1 .* no Example"):
        steps_of(path)


def test_rare_encodings_give_what_protobuf_says(tmp_path, engine):
    usual = {"n": ints(1, 300), "f": floats(0.5, 2), "b": strings(b"x", b"y" * 999)}
    unpacked = field(2, b"".join(b"\x0d" + struct.pack("<f", x) for x in (0.5, 2)))
    value_first = field(1, field(2, usual["n"]) + field(1, b"n"))
    payloads = [
        example(usual),
        example(usual, f=unpacked),
        example(usual, n=field(3, field(1, varint(1)) + field(1, varint(300)))),
        example(usual, n=ints(1) + ints(300)),
        example(usual, n=floats(9) + usual["n"]),
        example(usual, n=ints(7, 7, 7)) + example(n=usual["n"]),
        field(1, entries({k: usual[k] for k in "fb"}) + value_first),
        example(usual) + b"\x48\x05" + field(9, b"unknown"),
        example(usual, empty=b"", kindless=field(3, b"")),
    ]
    features = {"n": tio.VarLen("int64"), "f": tio.VarLen("float32"), "b": tio.VarLen(bytes)}
    batch = tio.Steps(
        tio.TFRecordDataset(write(tmp_path / "part", payloads), features), group=None
    )[:]
    assert plain([batch[name] for name in "nfb"]) == [
        [1, 300] * 9,
        [0.5, 2] * 9,
        [b"x", b"y" * 999] * 9,
    ]


@settings(max_examples=40)
@given(
    st.lists(odd_payloads | mutated(), min_size=1, max_size=3),
    st.sampled_from([("i", "int64"), ("f", "float32"), ("b", bytes)]),
    st.booleans(),
)
def test_any_encoding_gives_the_steps_of_the_whole_record(records, key, is_list):
    name, spec = key[0], tio.VarLen(key[1])
    # With a feature list among the specs, the dataset reads the same sections as the index.
    features = {name: tio.FeatureList(spec) if is_list else spec}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = write(Path(folder, "part"), records)
        try:
            whole = tio.TFRecordDataset(path, features | {"none": tio.FeatureList(spec)})[:]
        except tio.FeatureError:
            with pytest.raises(tio.FeatureError):
                tio.Steps(tio.TFRecordDataset(path, features), group=None)
        else:
            found = tio.Steps(tio.TFRecordDataset(path, features), group=None).column(name)
            assert repr(plain(found)) == repr([s for steps in plain(whole[name]) for s in steps])


def test_many_shards_need_few_descriptors(tmp_path, few_files):
    record = example({"steps/frame": strings(bytes(300))})
    paths = [write(tmp_path / f"part-{n}", [record]) for n in range(300)]
    steps = steps_of(paths, {"steps/frame": tio.VarLen(tio.Raw("uint8"))}, None)
    assert np.array_equal(steps[:]["steps/frame"], np.zeros((300, 300)))
