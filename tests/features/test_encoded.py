import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.support import example, ids, ints, plain, strings, write


def numbers(encoded):
    return np.array(json.loads(encoded), np.int16)


def draw(encoded):
    return tio.rng().integers(2**40, size=1)


def stored(folder, values):
    return write(folder / "a", [example(id=ints(i), v=strings(v)) for i, v in enumerate(values)])


def dataset(folder, values, spec, **options):
    return tio.TFRecordDataset(stored(folder, values), {"v": spec}, **options)


def test_it_batches_as_raw_does(tmp_path, engine):
    values = [b"[1, 2]", b"[3, 4]", b"[5]"]
    stacked = dataset(tmp_path, values, tio.Encoded(numbers))
    assert (stacked[:2]["v"].tolist(), stacked[0]["v"].dtype) == ([[1, 2], [3, 4]], torch.int16)
    with pytest.raises(tio.FeatureError, match=r"record 2 .* pad=value"):
        stacked[:]
    padded = dataset(tmp_path, values, tio.Encoded(numbers, pad=-1))
    assert next(iter(DataLoader(padded, 3)))["v"].tolist() == [[1, 2], [3, 4], [5, -1]]
    listed = dataset(tmp_path, values, tio.Encoded(numbers, stack=False))[:2]["v"]
    assert type(listed) is list and plain(listed) == [[1, 2], [3, 4]]


def test_any_array_or_tensor_is_copied_into_the_batch(tmp_path):
    buffer = np.zeros(2, np.uint8)

    def reusing(encoded):
        buffer[:] = list(encoded)
        return buffer

    for decode, dtype, expected in [
        (reusing, torch.uint8, [[1, 2], [3, 4]]),
        (lambda b: np.frombuffer(b, np.uint8)[::-1], torch.uint8, [[2, 1], [4, 3]]),
        (lambda b: np.frombuffer(b, ">i2")[0:], torch.int16, [[258], [772]]),
        (lambda b: np.float32(b[0]), torch.float32, [1, 3]),
        (lambda b: torch.tensor(list(b)).bfloat16(), torch.bfloat16, [[1, 2], [3, 4]]),
    ]:
        found = dataset(tmp_path, [b"\1\2", b"\3\4"], tio.Encoded(decode))[:]["v"]
        assert (found.tolist(), found.dtype) == (expected, dtype)


@pytest.mark.parametrize("default", [b"[7, 8]", torch.tensor([7, 8], dtype=torch.int16)])
def test_a_default_is_bytes_or_an_array(tmp_path, default):
    values = dataset(tmp_path, [b"", b"[1, 2]"], tio.Encoded(numbers, default=default))
    values[0]["v"].zero_()
    assert values[:]["v"].tolist() == [[7, 8], [1, 2]]


def sequences(folder, episodes):
    payloads = [
        example({"v": strings(*own)}, lists={"w": [strings(value) for value in own]})
        for own in episodes
    ]
    return write(folder / "sequences", payloads)


def test_steps_decode_only_their_windows(tmp_path):
    seen = []

    def decode(encoded):
        seen.append(int(encoded))
        return numbers(encoded)

    path = sequences(tmp_path, [[b"%d" % t for t in range(50)]])
    for name, kind in (("v", tio.VarLen), ("w", tio.FeatureList)):
        episodes = tio.TFRecordDataset(path, {name: kind(tio.Encoded(decode))})
        assert episodes[0][name].tolist() == list(range(50))
        seen.clear()
        options = {"prepare": lambda whole: whole, "keep": lambda _: slice(5, None), "trim": True}
        steps = tio.Steps(episodes, {name: [0, 2]}, group=[name], **options)
        assert steps[10][name].tolist() == seen == [15, 17]


def test_each_sample_has_its_own_random_numbers_which_its_values_share(tmp_path):
    spec = tio.Encoded(draw)
    features = {"v": tio.VarLen(spec), "w": tio.FeatureList(tio.VarLen(spec))}
    episodes = tio.TFRecordDataset(sequences(tmp_path, [[b"a", b"b", b"c"]] * 4), features)
    steps = tio.Steps(episodes, {"v": [0, 1], "w": [0, 1]}, group=None)
    for data in (episodes, steps):
        (batch,) = plain(list(tio.Loader(data, 12)))
        draws = [{*np.ravel(v), *np.ravel(w)} for v, w in zip(batch["v"], batch["w"], strict=True)]
        assert {len(own) for own in draws} == {1} and len(set().union(*draws)) == len(data)
        in_pairs = plain(list(tio.Loader(data, 2, num_workers=2)))
        assert [row for pair in in_pairs for row in pair["v"]] == batch["v"]


def test_an_exception_makes_a_bad_sample_with_that_cause(tmp_path):
    path = sequences(tmp_path, [[b"1"], [b"2", b"oops"]])
    spec = tio.Encoded(numbers)
    episodes = tio.TFRecordDataset(path, {"w": tio.FeatureList(spec)})
    for read in (
        lambda: dataset(tmp_path, [b"1", b"oops"], spec)[:],
        lambda: episodes[:],
        lambda: tio.Steps(episodes, group=None)[:],
    ):
        with pytest.raises(tio.FeatureError, match=r"record 1 .* JSONDecodeError") as caught:
            read()
        assert isinstance(caught.value.__cause__, json.JSONDecodeError)


def test_on_error_skips_or_replaces_what_the_decoder_refuses(tmp_path):
    path = stored(tmp_path, [b"0", b"oops", b"2"])
    features = {"id": tio.Fixed("int64"), "v": tio.Encoded(numbers)}
    with pytest.warns(UserWarning, match="record 1"):
        assert ids(tio.Loader(tio.TFRecordStream(path, features, on_error="skip"), 2)) == [0, 2]
    with pytest.warns(UserWarning, match="record 1"):
        assert tio.TFRecordDataset(path, features, on_error="replace")[:]["v"].tolist() == [0, 2, 2]


@pytest.mark.parametrize("result", [None, [1], {"a": np.ones(1)}, np.array(["a"]), b"a", 1])
def test_a_result_that_is_no_array_is_never_passed_over(tmp_path, result):
    values = dataset(tmp_path, [b"a"] * 2, tio.Encoded(lambda _: result), on_error="replace")
    with pytest.raises(tio.FeatureError, match=r"record 0 .* one tensor or array of numbers.*\.$"):
        values[0]


def test_lengths_follow_a_decoder_that_has_changed(tmp_path):
    repeats = [1]
    spec = tio.Encoded(lambda encoded: numbers(encoded).repeat(repeats[0]))
    values = dataset(tmp_path, [b"[1, 2]", b"[3]"], spec)
    assert values.lengths("v").tolist() == [2, 1]
    repeats[0] = 3
    assert values.lengths("v").tolist() == [6, 3]
    with pytest.raises(ValueError, match="has no length"):
        dataset(tmp_path, [b"1"], tio.Encoded(numbers)).lengths("v")


def test_bad_arguments_are_explained():
    with pytest.raises(TypeError, match="function of bytes"):
        tio.Encoded("mp4")
    with pytest.raises(TypeError, match="bytes, a tensor or an array"):
        tio.Encoded(numbers, default=0)
    with pytest.raises(ValueError, match=r"Bad default .* JSONDecodeError"):
        tio.Encoded(numbers, default=b"oops")
