import pytest

import torchrec_io as tio
from tests.data.steps.episodes import payload, pixels, places, png, shards, unbatched
from tests.records.test_step_index import EXPECTED, LENGTHS, read, steps_of
from tests.support import example, field, flip, flip_quietly, plain, strings, write


@pytest.fixture
def data(tmp_path):
    shards(tmp_path / "data", LENGTHS, per_shard=4)
    return tmp_path / "data"


def test_a_damaged_frame_is_an_error_only_for_the_samples_that_hold_it(data, engine):
    steps, path = steps_of(data), data / "part-000"
    flip_quietly(path, path.read_bytes().index(png(pixels(2, 1))) + 100)
    for index, expected in enumerate(EXPECTED):
        if index not in (5, 6):
            assert plain(steps[index]) == expected
    with pytest.raises(
        tio.CorruptRecordError, match=r'record 2 .* value 1 of feature "steps/image" fails'
    ):
        steps[[0, 6, 9]]
    replacing = steps_of(data, on_error="replace")
    with pytest.warns(UserWarning, match="record 2"):
        found = unbatched(replacing[:])
    assert found[:5] + found[7:] == EXPECTED[:5] + EXPECTED[7:]
    assert all(sample in EXPECTED[:5] + EXPECTED[7:] for sample in found[5:7])


def test_an_undecodable_frame_names_its_step_or_is_replaced(tmp_path):
    frames = {"steps/image": strings(png(pixels(1, 0)), png(pixels(1, 1))[:200])}
    path = write(tmp_path / "part", [payload(0, 3), payload(1, 2, **frames)])
    with pytest.raises(tio.FeatureError, match=r'record 1 .* "steps/image" at step 1 '):
        steps_of(path)[:]
    with pytest.warns(UserWarning, match="record 1"):
        found = places([steps_of(path, on_error="replace")[:]])
    assert found[:4] == [(0, 0), (0, 1), (0, 2), (1, 0)] and found[4] in found[:4]


@pytest.mark.parametrize("shift", [-10, 900], ids=["header", "frame"])
def test_an_episode_that_is_damaged_when_indexed_is_an_error_or_left_out(data, shift):
    path = data / "part-000"
    flip(path, path.read_bytes().index(payload(2, 3)) + shift)
    with pytest.warns(UserWarning, match="record 2 .* gives no steps"):
        assert read(path, on_error="replace") == EXPECTED[:4] + EXPECTED[7:]
    for attempt in (lambda: steps_of(path), lambda: tio.build_index(path, steps=True)):
        with pytest.raises(tio.CorruptRecordError, match=r"record 2 .* fails its checksum"):
            attempt()


def test_an_episode_that_keep_cannot_be_shown_is_left_out(tmp_path):
    tensors = [b"\xff", b"\x08\x01\x12\x00\x22\x04\0\0\x80?"]  # No TensorProto, and the float 1.
    payloads = [payload(e, 1, **{"steps/x": strings(tensors[e % 2])}) for e in range(6)]
    features = {
        "id": tio.Fixed("int64"),
        "steps/x": tio.VarLen(tio.SerializedTensor("float32", ())),
    }
    episodes = tio.TFRecordDataset(write(tmp_path / "part", payloads), features, on_error="replace")
    with pytest.warns(UserWarning, match="left out"):
        steps = tio.Steps(episodes, prepare=dict, keep=lambda episode: episode["steps/x"] == 1)
    assert places([steps[:]]) == [(1, 0), (3, 0), (5, 0)]


@pytest.mark.parametrize("is_list", [False, True])
def test_the_steps_of_a_record_share_its_limit_on_filled_tensors(tmp_path, is_list):
    # One float32, to be repeated 100 times.
    tensor = b"\x08\x01" + field(2, field(2, b"\x08\x64")) + field(5, b"\0\0\x80?")
    spec = tio.VarLen(tio.SerializedTensor(max_fill_bytes=1000))
    payload = example({"steps/v": strings(*[tensor] * 3)})
    if is_list:
        spec, payload = tio.FeatureList(spec), example(lists={"steps/v": [strings(tensor)] * 3})
    episodes = tio.TFRecordDataset(write(tmp_path / "a", [payload]), {"steps/v": spec})
    assert tio.Steps(episodes)[0]["steps/v"].sum() == 100
    for way in (
        lambda: episodes[0],
        lambda: tio.Steps(episodes).column("steps/v"),
        lambda: tio.Steps(episodes, keep=lambda _: True),
        lambda: tio.Steps(episodes, {"steps/v": range(3)})[0],
    ):
        with pytest.raises(tio.FeatureError, match="over the limit of 333"):
            way()
