"""Inference does work in proportion to the data, however many keys it has."""

import pytest

import torchrec_io as tio
from tests.support import example, floats, ints, strings, write
from torchrec_io.features import infer


def test_records_are_asked_only_for_keys_near_them(tmp_path, monkeypatch):
    path = write(tmp_path / "a", [example({"id": ints(1), f"k{n}": ints(1)}) for n in range(4096)])
    add, calls = infer.Summary.add, []
    monkeypatch.setattr(infer.Summary, "add", lambda *a: calls.append(1) or add(*a))
    features = tio.infer_features(path)
    assert len(calls) == 4096 + 4
    assert features.pop("id") == tio.Fixed("int64")
    assert features == {f"k{n}": tio.VarLen("int64") for n in range(4096)}


def test_blocks_of_any_size_give_the_same_specs(tmp_path, monkeypatch):
    monkeypatch.setattr(infer, "_MAX_COUNTS", 10)
    monkeypatch.setattr(infer, "_FEW_KEYS", 0)
    both = {"pair": floats(1, 2), "late": b""}
    payloads = [example(both, {"steps": [ints(1)]}, early=ints(1))] * 9
    payloads += [example(both | {"late": strings(b"a")})] * 9
    assert tio.infer_features(write(tmp_path / "a", payloads)) == {
        "early": tio.VarLen("int64"),
        "late": tio.VarLen(str),
        "pair": tio.Fixed("float32", 2),
        "steps": tio.FeatureList(tio.Fixed("int64")),
    }


def test_a_change_of_kind_is_noticed_long_after_a_key_was_last_seen(tmp_path):
    payloads = [example({f"k{n}": ints(1)}) for n in range(2100)] + [example(k0=floats(1))]
    with pytest.raises(tio.FeatureError, match=r'record 2100 .*"k0" is stored both'):
        tio.infer_features(write(tmp_path / "a", payloads))
