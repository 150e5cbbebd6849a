"""The two engines agree, in values and in errors."""

import os
import struct

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given, settings
from hypothesis import strategies as st

import torchrec_io as tio
from tests.support import example, field, floats, ints, plain, strings, varint, write
from torchrec_io.codec import reference

NAMES = [b"i", b"f", b"b", b"other", b"a much longer name", b"", b"\xff"]
INT64 = st.one_of(st.integers(0, 127), st.integers(0, 2**21), st.integers(-(2**63), 2**63 - 1))


def joined(parts, most=3):
    return st.lists(parts, max_size=most).map(b"".join)


def sized(number, body):
    return body.map(lambda content: field(number, content))


unknown = st.sampled_from(
    [b"\x48\x05", b"\x4a\x02hi", b"\x4d1234", b"\x4912345678", b"\x4b\x08\x01\x4c", b"\xf8\x7f\x00"]
)
packed = st.lists(INT64, max_size=90).map(lambda values: b"".join(map(varint, values)))
float_bytes = st.floats(width=32).map(lambda value: struct.pack("<f", value))
LISTS = {
    1: joined(sized(1, st.binary(max_size=9)) | unknown),
    2: joined(sized(1, joined(float_bytes)) | float_bytes.map(b"\x0d".__add__) | unknown),
    3: joined(sized(1, packed) | INT64.map(lambda value: b"\x08" + varint(value)) | unknown),
}


@st.composite
def entry(draw, is_list):
    name = draw(st.sampled_from(NAMES))
    usual = {b"i": 3, b"f": 2, b"b": 1}.get(name, 3)
    kinds = st.sampled_from([usual] * 20 + [1, 2, 3])
    one = kinds.flatmap(lambda kind: sized(kind, LISTS[kind]))
    feature = st.one_of(one, one, one, joined(one | unknown, 2))
    value = sized(2, joined(sized(1, feature) | unknown) if is_list else feature)
    parts = [field(1, name), draw(value), *draw(st.lists(value | unknown, max_size=1))]
    return field(1, b"".join(draw(st.permutations(parts))[: draw(st.sampled_from([3, 3, 3, 1]))]))


payloads = joined(
    sized(1, joined(entry(False) | unknown)) | sized(2, joined(entry(True))) | unknown, 2
)


@st.composite
def mutated(draw):
    payload = bytearray(draw(payloads))
    for _ in range(draw(st.integers(1, 3)) if payload else 0):
        payload[draw(st.integers(0, len(payload) - 1))] = draw(st.integers(0, 255))
    return bytes(payload[: draw(st.sampled_from([None, None, -1]))])


SPECS = st.sampled_from(
    [
        None,
        {"i": tio.VarLen("int64"), "f": tio.VarLen("float32"), "b": tio.VarLen(bytes)},
        {"i": tio.Fixed("int16", default=7), "b": tio.Raw("uint16", default=0, pad=0)},
        {"f": tio.Fixed("float32", 2), "b": tio.Fixed(str)},
        {"i": tio.FeatureList(tio.VarLen("int64")), "b": tio.FeatureList(tio.VarLen(bytes))},
        {"f": tio.FeatureList(tio.Fixed("float32", default=0)), "i": tio.VarLen("int64", pad=0)},
    ]
)


@pytest.fixture
def native():
    return pytest.importorskip("torchrec_io.codec._native")


def outcome(engine, path, features):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHREC_IO_ENGINE", engine)
        try:
            return repr(plain(tio.TFRecordDataset(path, features)[:]))
        except tio.TFRecordError as error:
            return type(error), str(error)


@settings(max_examples=600)
@given(st.lists(payloads | mutated(), min_size=1, max_size=3), SPECS)
def test_engines_agree_on_odd_and_broken_encodings(native, tmp_path, records, features):
    path = write(tmp_path / "data", records)
    assert outcome("native", path, features) == outcome("python", path, features)


@given(st.lists(st.lists(INT64, max_size=300), min_size=1, max_size=4))
def test_integers_of_every_width_are_read_exactly(engine, tmp_path, rows):
    path = write(tmp_path / "data", [example(i=ints(*row)) for row in rows])
    assert plain(tio.TFRecordDataset(path, {"i": tio.VarLen("int64")})[:]["i"]) == rows


@pytest.mark.parametrize("bits", [7, 14, 21, 28, 29, 56, 63])
def test_large_outputs_are_read_exactly(engine, tmp_path, bits):
    """The extension stores them in whole cache lines, so rows begin and end all over those."""
    rng, lengths = np.random.default_rng(bits), [*range(120, 300), 2047, 2048, 2049, 100_000]
    rows = [(rng.integers(2**bits, size=n) >> rng.integers(bits, size=n)).tolist() for n in lengths]
    blobs = [rng.bytes(5 * n) for n in lengths]
    records = [example(i=ints(*r), b=strings(b)) for r, b in zip(rows, blobs, strict=True)]
    features = {"i": tio.VarLen("int64"), "b": tio.Fixed(bytes)}
    batch = tio.TFRecordDataset(write(tmp_path / "data", records), features)[:]
    assert plain(batch) == {"i": rows, "b": blobs}


def one_entry(*parts):
    return field(1, field(1, b"".join(parts)))


KEY = field(1, b"i")
ODD_ENCODINGS = {
    "unpacked": (example(i=field(3, b"\x08\x01\x08\x02")), [1, 2]),
    "both in turn": (example(i=field(3, b"\x08\x01\x0a\x02\x02\x03\x08\x04")), [1, 2, 3, 4]),
    "value before key": (one_entry(field(2, ints(5)), KEY), [5]),
    "last duplicate wins": (example(i=floats(1)) + example(i=ints(2)), [2]),
    "joined examples merge": (example(i=ints(1)) + example(j=ints(2)), [1]),
    "a value in two parts": (one_entry(KEY, field(2, ints(1)), field(2, ints(2))), [1, 2]),
    "the last kind wins": (example(i=strings(b"x") + ints(3)), [3]),
    "unknown fields": (b"\x78\x01" + one_entry(b"\x4d1234", KEY, field(2, ints(6))), [6]),
    "an unknown group": (b"\x4b\x08\x01\x4c" + example(i=ints(7)), [7]),
    "a padded varint": (example(i=field(3, field(1, b"\x81\x80\x00"))), [1]),
    "zero length": (b"", []),
    "the context of a sequence": (example(i=ints(8), lists={"i": [ints(9)]}), [8]),
}


@pytest.mark.parametrize(("payload", "expected"), ODD_ENCODINGS.values(), ids=ODD_ENCODINGS)
def test_odd_encodings_read_as_protobuf_reads_them(engine, tmp_path, payload, expected):
    dataset = tio.TFRecordDataset(write(tmp_path / "data", [payload]), {"i": tio.VarLen("int64")})
    assert dataset[0]["i"].tolist() == expected


@pytest.mark.parametrize("before", [0, 3, 60, 100])
@pytest.mark.parametrize("key", ["i", "unwanted"])
def test_a_varint_of_eleven_bytes_is_malformed(engine, tmp_path, before, key):
    run = b"\x01" * before + b"\x80" * 10 + b"\x01" * 100
    path = write(tmp_path / "data", [example({key: field(3, field(1, run))})])
    with pytest.raises(tio.FeatureError, match="no Example"):
        tio.TFRecordDataset(path, {"i": tio.VarLen("int64")})[0]


def test_ordinary_batches_never_fall_back_to_the_reference(native, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "native")
    monkeypatch.delattr(reference.Engine, "parse")
    sizes = [0, 1, 5000, 2, 0, 40_000, 3]  # Each outgrows, or undershoots, the room for the last.
    records = [
        example(i=ints(*range(n)), b=strings(b"x" * n), lists={"f": [floats(1)] * (n % 7)})
        for n in sizes
    ]
    features = {"i": tio.VarLen("int64"), "b": tio.Fixed(bytes)}
    features["f"] = tio.FeatureList(tio.Fixed("float32"))
    path = write(tmp_path / "data", records)
    expected = [{"i": list(range(n)), "b": b"x" * n, "f": [1] * (n % 7)} for n in sizes]
    assert plain(list(tio.TFRecordDataset(path, features))) == expected
    assert plain(list(tio.TFRecordStream(path, features))) == expected


@pytest.mark.parametrize("hardware", [False, True])
def test_both_crc_paths_match_the_crc32c_package(native, hardware):
    data = np.random.default_rng(0).bytes(70_000)
    try:
        assert native.use_hardware_crc(hardware) <= hardware
        assert native.crc32c(b"123456789") == 0xE3069283
        for size in [*range(40), 1535, 1536, 1537, 3072, 4611, 69_990]:
            for start in range(8):
                assert native.crc32c(data[start:][:size]) == crc32c(data[start:][:size])
    finally:
        native.use_hardware_crc(True)


@pytest.mark.parametrize(("start", "end"), [(-1, 4), (5, 4), (0, 33), (2**62, 2**62)])
def test_the_extension_refuses_spans_outside_the_data(native, start, end):
    with pytest.raises(ValueError, match="do not fit"):
        native.check(np.zeros(32, np.uint8), np.array([start]), np.array([end]), 2)


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI insists on a compiler")
def test_the_extension_was_built(monkeypatch):
    monkeypatch.delenv("TORCHREC_IO_ENGINE", raising=False)
    assert tio.engine() == "native"


def test_an_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_ENGINE", "fast")
    with pytest.raises(ValueError, match='"native" or "python"'):
        tio.engine()
