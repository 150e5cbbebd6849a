"""Shuffling, locating and collecting rows, and parsing straight into a batch's arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchrec_io as tio
from tests.support import example, floats, ints, plain, strings, write
from torchrec_io import codec
from torchrec_io.codec.reference import Engine

native, reference = pytest.importorskip("torchrec_io.codec.native").NativeEngine(), Engine()


@given(st.integers(1, 2**62), st.lists(st.integers(0, 2**64 - 1), min_size=8, max_size=8))
def test_both_engines_shuffle_alike(size, seeds):
    first = np.arange(max(0, size - 50), size, dtype=np.uint64)
    second, bits = first.copy(), max((size - 1).bit_length(), 6)
    native.permute(first, size, bits, np.array(seeds, np.uint64))
    reference.permute(second, size, bits, np.array(seeds, np.uint64))
    assert first.tolist() == second.tolist()


def test_indices_are_located_past_empty_spans(engine):
    spans = np.array([[0, 7, 0, 0], [0, 3, 1, 2], [2, 9, 0, 5], [2, 4, 0, 5], [3, 8, 0, 7]])
    entries, out = np.array([0, 0, 10, 30, 60, 0, 25, 0]), np.empty((4, 3), np.int64)
    codec.active().locate(np.array([2, 0, 1]), spans, entries, out)
    assert out.tolist() == [[4, 3, 3], [0, 1, 2], [0, 10, 30], [25, 20, 30]]


def test_rows_are_collected_from_several_arrays(engine):
    arrays, out = [np.arange(6).reshape(3, 2), -np.arange(4).reshape(2, 2)], np.empty((3, 2), int)
    codec.active().collect(arrays, *np.array([[1, 0, 0], [1, 2, 0], [2, 2, 2]]), out, 16)
    assert out.tolist() == [[-2, -3], [0, 1], [2, 3]]


@pytest.mark.parametrize(
    "call",
    [
        lambda: native.permute(np.array([64], np.uint64), 64, 6, np.zeros(8, np.uint64)),
        lambda: native.permute(np.array([0], np.uint64), 65, 6, np.zeros(8, np.uint64)),
        lambda: native.locate(np.array([1]), np.zeros((1, 4), int), np.arange(2), np.empty(4, int)),
        lambda: native.locate(
            np.array([-1]), np.zeros((1, 4), int), np.arange(2), np.empty(4, int)
        ),
        lambda: native.locate(np.array([0]), np.zeros((0, 4), int), np.arange(2), np.empty(4, int)),
        lambda: native.collect([np.arange(2)], *np.array([[0], [2], [3]]), np.empty(1, int), 8),
        lambda: native.collect([np.arange(2)], *np.array([[0], [0], [2**61]]), np.empty(0), 8),
    ],
)
def test_the_extension_refuses_what_would_leave_its_buffers(call):
    with pytest.raises(ValueError, match="do not fit"):
        call()


@pytest.mark.parametrize(
    ("spec", "sound", "others"),
    [
        (tio.Fixed("int64", (2,)), ints(1, 2), [ints(1), ints(1, 2, 3)]),
        (tio.Fixed("float32"), floats(1), [None, floats(1, 2)]),
        (tio.Raw("uint8", (2,)), strings(b"ab"), [strings(b"a"), strings(b"abc")]),
        (tio.Raw("uint8", (2,)), strings(b"ab"), [strings(b"a", b"b"), strings(b"ab", b"")]),
        (tio.Raw("uint8", (2,)), strings(b"ab"), [strings(b"ab"), None]),
    ],
)
def test_sizes_that_only_add_up_are_still_an_error(tmp_path, spec, sound, others):
    values = [sound, *others]
    path = write(tmp_path / "data", [example({"x": v} if v else {}) for v in values])
    dataset = tio.TFRecordDataset(path, {"x": spec})
    first = plain(dataset[[0]])
    with pytest.raises(tio.FeatureError, match=f"record {1 if others[0] != sound else 2} "):
        dataset[:]
    assert plain(dataset[[0]]) == first


def test_a_shape_that_is_far_too_large_takes_no_memory(tmp_path):
    path = write(tmp_path / "data", [example(x=ints(1))])
    with pytest.raises(tio.FeatureError, match="holds 1 value"):
        tio.TFRecordDataset(path, {"x": tio.Fixed("int64", (2**31, 2**31))})[[0]]
