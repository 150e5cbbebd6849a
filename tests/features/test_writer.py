import gc
import gzip
import os
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ID, example, floats, framed, ids, ints, python, strings

WRITABLE = {
    k: v for k, v in SPECS.items() if k not in ("pairs", "shallow", "shallow_rgb", "deep_rgb")
}


@pytest.mark.parametrize("compression", [None, "GZIP", "zlib"])
def test_a_round_trip_is_exact(tmp_path, compression):
    samples = list(tio.TFRecordDataset(FIXTURES / "specs.tfrecord", WRITABLE))
    with tio.TFRecordWriter(tmp_path / "out", WRITABLE, compression=compression) as writer:
        for sample in samples:
            writer.write(sample)
    assert describe(list(tio.TFRecordDataset(tmp_path / "out", WRITABLE))) == describe(samples)


@pytest.mark.parametrize(
    ("compression", "inflate"),
    [(None, bytes), ("GZIP", gzip.decompress), ("ZLIB", zlib.decompress)],
)
def test_values_are_encoded_by_their_type_without_specs(tmp_path, compression, inflate):
    with tio.TFRecordWriter(tmp_path / "out", compression=compression) as writer:
        writer.write(
            {"a": {"i": np.eye(2, dtype=bool)}, "f": torch.ones(1), "s": ["é", b"\0"], "e": []}
        )
        writer.write(b"raw")
    features = {"a/i": ints(1, 0, 0, 1), "f": floats(1), "s": strings(b"\xc3\xa9", b"\0"), "e": b""}
    assert inflate((tmp_path / "out").read_bytes()) == framed(example(features), b"raw")


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=30, max_size=40))
def test_integers_are_canonical_varints(tmp_path, values):
    with tio.TFRecordWriter(tmp_path / "out") as writer:
        writer.write({"i": values})
    assert (tmp_path / "out").read_bytes() == framed(example(i=ints(*values)))


def test_named_dimensions_are_written_and_optional_features_left_out(tmp_path):
    features = {"x": tio.Raw("uint8", ("h", "w")), "w": tio.Fixed("int32"), "y": tio.VarLen(str)}
    with tio.TFRecordWriter(tmp_path / "out", features) as writer:
        writer.write({"x": [[1, 2]]})
    assert (tmp_path / "out").read_bytes() == framed(
        example(x=strings(b"\1\2"), h=ints(1), w=ints(2))
    )


@pytest.mark.parametrize(
    ("spec", "sample", "message"),
    [
        (tio.Fixed("int64"), {}, "lacks it"),
        (tio.Fixed("int64"), {"x": 1, "y": 2}, "not among the features"),
        (tio.Fixed("int64"), {"x": 1.5}, "does not fit"),
        (tio.Fixed("int64"), {"x": 2**63}, "does not fit"),
        (tio.Fixed("int64"), {"x": "one"}, "expected numbers"),
        (tio.Fixed("uint8"), {"x": -1}, "does not fit"),
        (tio.Fixed("float64"), {"x": 0.1}, "Raw"),
        (tio.Fixed("float32", (2, 3)), {"x": np.ones((3, 2))}, "shape"),
        (tio.VarLen("float32", 2), {"x": [1, 2, 3]}, "shape"),
        (tio.Raw("uint8", ("h",)), {"x": [1], "h": 2}, "would be both"),
        (tio.Image(), {"x": np.zeros((4, 4, 3), np.uint8)}, r"not \[3, H, W\]"),
        (tio.Image(), {"x": b"not an image"}, "no encoded image"),
        (tio.SerializedTensor("int8", (2,)), {"x": [1]}, "shape"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused_and_the_rest_kept(tmp_path, spec, sample, message):
    with tio.TFRecordWriter(tmp_path / "out", {"x": spec}) as writer:
        writer.write(b"before")
        with pytest.raises(tio.FeatureError, match=f"record 1: cannot write feature.*{message}"):
            writer.write(sample)
    assert (tmp_path / "out").read_bytes() == framed(b"before")


@pytest.mark.parametrize(("count", "shards"), [(0, 1), (4, 2), (5, 3)])
def test_shards_appear_only_when_all_are_complete(tmp_path, count, shards):
    with tio.TFRecordWriter(tmp_path / "new/t", ID, shard_size=2) as writer:
        for n in range(count):
            writer.write({"id": n})
        assert not list(tmp_path.glob("new/t*"))
    assert sorted(os.listdir(tmp_path / "new")) == [
        f"t-{i:05d}-of-{shards:05d}" for i in range(shards)
    ]
    assert ids(tio.TFRecordDataset(writer.paths, ID)) == list(range(count))
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")


def test_an_exception_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(KeyError), tio.TFRecordWriter(tmp_path / "out") as writer:
        writer.write(b"new")
        raise KeyError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "accident",
    ["os.kill(os.getpid(), 9)", "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"],
)
def test_a_kill_or_a_full_disk_leaves_nothing_that_reads_as_data(tmp_path, accident):
    script = f"""import os, resource, torchrec_io as tio
with tio.TFRecordWriter("t", shard_size=1) as writer:
    writer.write(b"first"); writer.write(b"second"); {accident}; writer.write(bytes(99999))"""
    assert python("-c", script, cwd=tmp_path, check=False).returncode != 0
    with pytest.raises(FileNotFoundError):
        tio.TFRecordDataset(tmp_path)


def test_forgetting_to_close_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        tio.TFRecordWriter(tmp_path / "out").write(b"x")
        gc.collect()


def test_large_integers_and_empty_arrays_come_back_exactly(tmp_path):
    features = {"big": tio.Raw("uint64"), "none": tio.Raw("float32", ("n", -1))}
    with tio.TFRecordWriter(tmp_path / "out", features) as writer:
        writer.write({"big": [2**63 + 1, 1], "none": np.zeros((0, 4))})
    sample = tio.TFRecordDataset(tmp_path / "out", features)[0]
    assert (sample["big"].tolist(), len(sample["none"])) == ([2**63 + 1, 1], 0)
