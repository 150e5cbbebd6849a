import gc
import gzip
import io
import os
import zlib

import numpy as np
import PIL.Image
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
    ("accident", "status", "said"),
    [
        ("os.kill(os.getpid(), 9)", -9, ""),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", 1, "File too large"),
    ],
)
def test_a_kill_or_a_full_disk_leaves_nothing_that_reads_as_data(tmp_path, accident, status, said):
    script = f"""import os, resource, torchrec_io as tio
with tio.TFRecordWriter("t", shard_size=1) as writer:
    writer.write(b"first"); writer.write(b"second"); {accident}; writer.write(bytes(99999))"""
    done = python("-c", script, cwd=tmp_path, check=False)
    assert done.returncode == status and said in done.stderr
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


@pytest.mark.parametrize(
    ("spec", "value", "message"),
    [
        (tio.Fixed("float32"), 2**24 + 1, "would round the integer 16777217"),
        (tio.Raw("float64"), np.array([2**63 - 1]), "would round the integer"),
        (tio.SerializedTensor("bfloat16"), [257], "would round the integer 257"),
        (tio.VarLen("int64"), [2**53 + 1, 1.0], "among floats"),
        (tio.Fixed("float32"), 1e39, "does not fit"),
        (tio.VarLen("int64"), np.ma.array([1, 2], mask=[0, 1]), "mask"),
        (tio.Raw("float32", default=9.0), np.zeros(0), "read as the default"),
        (tio.VarLen(tio.Raw("uint8", default=1)), [[1], []], "read as the default"),
        (tio.Fixed(str), b"\xff", "utf-8"),
        (tio.SerializedTensor(str), b"\xff", "utf-8"),
        (tio.Image("I;16"), PIL.Image.new("I", (2, 2), 70000), "does not fit uint16"),
        (tio.Image("L"), PIL.Image.new("F", (2, 2), 0.5), "does not fit"),
    ],
)
def test_a_value_that_would_come_back_changed_is_refused(tmp_path, engine, spec, value, message):
    with (
        tio.TFRecordWriter(tmp_path / "out", {"x": spec}) as writer,
        pytest.raises(tio.FeatureError, match=message),
    ):
        writer.write({"x": value})


def test_features_that_contradict_each_other_are_refused(tmp_path):
    features = {"x": tio.Raw("uint8", ("n",)), "n": tio.Fixed("uint8")}
    with tio.TFRecordWriter(tmp_path / "a", features) as a, tio.TFRecordWriter(tmp_path / "b") as b:
        with pytest.raises(tio.FeatureError, match="300 does not fit uint8"):
            a.write({"x": [0] * 300})
        with pytest.raises(tio.FeatureError, match="both nested and flat"):
            b.write({"a/b": 1, "a": {"b": 2}})


def test_integers_of_mixed_types_are_not_rounded(tmp_path):
    with tio.TFRecordWriter(tmp_path / "out") as writer:
        writer.write({"i": [np.uint64(2**53 + 1), -1]})
    assert (tmp_path / "out").read_bytes() == framed(example(i=ints(2**53 + 1, -1)))


def test_of_an_encoded_image_only_the_header_is_checked(tmp_path):
    content = io.BytesIO()
    PIL.Image.effect_noise((64, 64), 50).save(content, "JPEG")
    with tio.TFRecordWriter(tmp_path / "out", {"x": tio.Image()}) as writer:
        writer.write({"x": content.getvalue()[:-500]})
        with pytest.raises(tio.FeatureError):
            writer.write({"x": content.getvalue()[:30]})
    assert (tmp_path / "out").read_bytes() == framed(example(x=strings(content.getvalue()[:-500])))


EDGES = [0, 1, -1, 127, 128, 256, 2**24, 2**24 + 1, 2**31, 2**63 - 1, 2**63, -(2**63), True, 1.0]
EDGES += [0.1, 1e39, -np.inf, b"", b"\xff" * 200, "é", "\ud800", None, np.int32(-3), np.float32(2)]
VALUES = [
    *EDGES,
    *([a, b] for a in EDGES[::2] for b in EDGES[1::4]),
    *(np.arange(-1, 3).astype(t) for t in ("i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8", ">i8")),
    *([], (), (1, 2), range(2), {"a": 1}, np.zeros(0), np.eye(2), np.arange(4)[::2], np.array(7)),
    *(torch.tensor(5), torch.ones(2), torch.ones(2, requires_grad=True), np.bytes_(b"ab")),
    *(list(range(20_000)), memoryview(np.arange(2)), bytearray(b"ab"), np.datetime64(1, "s")),
]


@pytest.mark.parametrize(
    "spec",
    [
        None,
        *(tio.Fixed(t) for t in ("int64", "uint8", "uint64", "bool", "float32", "float16", str)),
        *(tio.VarLen(t) for t in ("int64", "int32", "float32", bytes)),
        *(tio.Fixed("int64", 2), tio.VarLen("float32", 2), tio.Raw("int64"), tio.Hash(5)),
    ],
    ids=repr,
)
def test_both_engines_write_and_refuse_the_same(tmp_path, monkeypatch, spec):
    pytest.importorskip("torchrec_io.codec._native")
    outcomes = []
    for engine in ("native", "python"):
        monkeypatch.setenv("TORCHREC_IO_ENGINE", engine)
        with tio.TFRecordWriter(tmp_path / engine, spec and {"x": spec}) as writer:
            for value in VALUES:
                try:
                    writer.write({"x": value})
                except tio.FeatureError as error:
                    writer.write(str(error).partition("cannot")[2].encode(errors="replace"))
        outcomes.append(list(tio.TFRecordStream(tmp_path / engine, bytes)))
    assert outcomes[0] == outcomes[1]


def test_an_error_in_reading_a_lazy_sample_keeps_its_own_place(tmp_path):
    class Unreadable(dict):
        def items(self):
            raise tio.FeatureError("source, record 7 (byte 0): it is bad.")

    with tio.TFRecordWriter(tmp_path / "copy", {"n": tio.Fixed("int64")}) as writer:
        with pytest.raises(tio.FeatureError) as caught:
            writer.write(Unreadable(n=1))
        assert (caught.value.file, caught.value.record) == ("source", 7)
