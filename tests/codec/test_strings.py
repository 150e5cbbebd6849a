import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchrec_io as tio
from tests.support import example, strings, write
from torchrec_io.codec.reference import Engine

native, reference = pytest.importorskip("torchrec_io.codec.native").NativeEngine(), Engine()


@given(st.lists(st.binary(max_size=400)), st.integers(1, 2**63 - 1))
def test_the_engines_hash_alike(values, buckets):
    bounds = np.cumsum([0, *map(len, values)])
    data, spans = np.frombuffer(b"".join(values), np.uint8), np.stack([bounds[:-1], bounds[1:]], 1)
    ours, theirs = np.empty((2, len(values)), np.int64)
    native.hash_buckets(data, spans, buckets, ours)
    reference.hash_buckets(data, spans, buckets, theirs)
    assert ours.tolist() == theirs.tolist()
    assert native.strings(data, spans, False) == values


@pytest.mark.parametrize("span", [(-1, 2), (3, 2), (0, 5)])
def test_a_span_outside_the_data_is_refused(span):
    data, spans = np.zeros(4, np.uint8), np.array([span])
    with pytest.raises(ValueError, match="do not fit"):
        native.strings(data, spans, False)
    with pytest.raises(ValueError, match="do not fit"):
        native.hash_buckets(data, spans, 10, np.empty(1, np.int64))


@pytest.mark.parametrize("collects", [False, True])
def test_splitting_leaves_the_collector_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        assert native.split([1, 2, 3], np.array([0, 2, 2, 3])) == [[1, 2], [], [3]]
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_text_keeps_its_nuls_and_bad_text_names_its_record(tmp_path, engine):
    rows = [["é\0".encode(), b""], [], [b"fine", b"ab\xff"], [b"ab\xff"]]
    path = write(tmp_path / "data", [example(x=strings(*row)) for row in rows])
    dataset = tio.TFRecordDataset(path, {"x": tio.VarLen(str)})
    assert dataset[:2]["x"] == [["é\0", ""], []]
    with pytest.raises(tio.FeatureError, match=r"record 2 .*b'ab\\xff', which is not UTF-8"):
        dataset[:]
