import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset

import torchrec_io as tio
from tests.data.steps.episodes import (
    FEATURES,
    SMALL,
    cut,
    dataset,
    episode,
    payload,
    pixels,
    png,
    unbatched,
)
from tests.support import FIXTURES, example, floats, ints, plain, strings, write
from torchrec_io.codec import images

pytestmark = pytest.mark.filterwarnings('ignore:With edge="drop"')
NAMES = [f"steps/{name}" for name in FEATURES["steps"]]
LENGTHS = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7]), min_size=1, max_size=4)
OFFSETS = st.lists(st.integers(-3, 3) | st.integers(-9, 9), min_size=1, max_size=4)
EDGES = st.sampled_from(["repeat", "zero", "drop"])


@st.composite
def windows_and_edges(draw, names):
    windows = draw(st.dictionaries(st.sampled_from(names), OFFSETS))
    return windows, draw(EDGES | st.fixed_dictionaries({}, optional=dict.fromkeys(windows, EDGES)))


def check(steps, expected):
    assert len(steps) == len(expected)
    assert plain(list(steps)) == expected
    if expected:
        order = np.random.default_rng(0).integers(len(expected), size=len(expected) + 3).tolist()
        assert unbatched(steps[order]) == [expected[i] for i in order]


@settings(max_examples=40)
@given(LENGTHS, windows_and_edges(NAMES))
def test_windows_agree_with_indexing_whole_episodes(engine, lengths, chosen):
    windows, edge = chosen
    with tempfile.TemporaryDirectory() as folder:
        steps = tio.Steps(dataset(Path(folder), lengths), windows, edge=edge)
        check(steps, cut([episode(e, n) for e, n in enumerate(lengths)], windows, edge))


@settings(max_examples=30)
@given(LENGTHS, windows_and_edges(["steps/pose", "steps/big", "steps/raw", "steps/words"]))
def test_windows_of_feature_lists_agree_too(engine, lengths, chosen):
    features = {
        "id": tio.Fixed("int64"),
        "steps": {
            "pose": tio.FeatureList(tio.Fixed("int64", (2,))),
            "big": tio.FeatureList(tio.Fixed("float32", (70,))),
            "raw": tio.FeatureList(tio.Raw("uint8", ("width",))),
            "words": tio.FeatureList(tio.Fixed(bytes, (2,))),
        },
    }
    whole, payloads = [], []
    for e, n in enumerate(lengths):
        steps = {
            "pose": [[-e, 7**t] for t in range(n)],
            "big": [[e + t / 4] * 70 for t in range(n)],
            "raw": [[e, t, 9] for t in range(n)],
            "words": [[b"", bytes([e, t]) * 100 * t] for t in range(n)],
        }
        lists = {
            "steps/pose": [ints(*step) for step in steps["pose"]],
            "steps/big": [floats(*step) for step in steps["big"]],
            "steps/raw": [strings(bytes(step)) for step in steps["raw"]],
            "steps/words": [strings(*step) for step in steps["words"]],
        }
        whole.append({"id": e, "steps": steps})
        payloads.append(example(id=ints(e), width=ints(3), lists=lists))
    with tempfile.TemporaryDirectory() as folder:
        episodes = tio.TFRecordDataset(write(Path(folder, "part"), payloads), features)
        check(tio.Steps(episodes, chosen[0], edge=chosen[1]), cut(whole, *chosen))


@pytest.mark.parametrize("width", [1, 7, 64, 700])
def test_long_lists_of_numbers_are_cut_anywhere(tmp_path, engine, width):
    rng = np.random.default_rng(width)
    numbers = rng.integers(-(2**63), 2**63, (150, width)) >> rng.integers(0, 64, (150, width))
    reals = rng.random((150, width), np.float32)
    record = example(i=ints(*numbers.ravel().tolist()), f=floats(*reals.ravel()))
    features = {"i": tio.VarLen("int64", (width,)), "f": tio.VarLen("float32", (width,))}
    episodes = tio.TFRecordDataset(write(tmp_path / "part", [record] * 2), features)
    batch = tio.Steps(episodes, {"i": [0, 1], "f": [0, 1]}, group=None, edge="drop")[149:]
    for name, values in (("i", numbers), ("f", reals)):
        assert np.array_equal(batch[name], np.stack([values[:-1], values[1:]], 1))


def test_steps_of_any_size_batch_as_their_spec_says(tmp_path):
    lists = {"seen": [ints(1, 2), ints(), ints(3)], "cloud": [strings(bytes(n)) for n in (1, 3, 2)]}
    features = {
        "seen": tio.FeatureList(tio.VarLen("int64")),
        "cloud": tio.FeatureList(tio.Raw("uint8"), pad=9),
    }
    episodes = tio.TFRecordDataset(write(tmp_path / "part", [example(lists=lists)]), features)
    batch = tio.Steps(episodes, group=None)[:]
    assert type(batch["seen"]) is tio.Ragged and plain(batch["seen"]) == [[1, 2], [], [3]]
    assert plain(batch["cloud"]) == [[0, 9, 9], [0, 0, 0], [0, 0, 9]]
    batch = tio.Steps(episodes, {"seen": [0, 1], "cloud": [0, 1]}, group=None, edge="zero")[1:]
    assert plain(batch["seen"]) == [[[], [3]], [[3], []]]
    assert plain(batch["cloud"]) == [[[0, 0, 0], [0, 0, 9]], [[0, 0, 9], [0, 0, 9]]]


def test_hashed_strings_have_windows(tmp_path):
    episodes = dataset(tmp_path, [5, 2], {"steps": {"text": tio.VarLen(tio.Hash(10**9), pad=0)}})
    windows = {"steps/text": [-2, 0]}
    check(tio.Steps(episodes, windows, edge="zero"), cut(plain(list(episodes)), windows, "zero"))


def test_other_features_are_passed_on_and_names_stay_flat(tmp_path):
    more = {"tags": ints(4, 5), "steps/rate": floats(15), "map": strings(png(pixels(9, 9)))}
    features = {
        "steps/number": tio.VarLen("int64"),
        "steps/rate": tio.Fixed("float32"),
        "tags": tio.VarLen("int64"),
        "map": tio.Image(),
        "origin": tio.Origin(),
    }
    path = write(tmp_path / "part", [payload(0, 0, **more), payload(1, 3, **more)])
    steps = tio.Steps(tio.TFRecordDataset(path, features))
    assert plain(steps[2]) == {
        "steps/number": 1002,
        "steps/rate": 15,
        "tags": [4, 5],
        "map": pixels(9, 9).tolist(),
        "origin": [0, 1],
        "window": {"episode": 1, "step": 2, "length": 3, "valid": {}},
    }
    assert type(steps[:]["tags"]) is tio.Ragged and steps[:]["window"]["valid"] == {}


def test_a_subset_gives_its_own_episodes(tmp_path):
    episodes = Subset(Subset(dataset(tmp_path, [1, 2, 3, 4]), range(1, 4)), torch.tensor([2, 0]))
    check(
        tio.Steps(episodes, {"steps/number": [1]}),
        cut([episode(3, 4), episode(1, 2)], {"steps/number": [1]}),
    )


@pytest.mark.parametrize("edge", ["repeat", "zero", "drop"])
def test_a_window_may_be_a_function(tmp_path, edge):
    windows = {"steps/image": lambda t, n: [n - 1 - t, -t], "steps/number": lambda t, n: (t - 1,)}
    steps = tio.Steps(dataset(tmp_path, [4, 0, 1, 6]), windows, edge=edge)
    check(steps, cut([episode(e, n) for e, n in enumerate([4, 0, 1, 6])], windows, edge))


def goal(t, n):
    return [tio.rng().integers(n - t)]


def test_goals_are_uniform_shared_and_a_function_of_the_seed(tmp_path):
    features = FEATURES | {"goal": tio.VarLen(tio.Image(), key="steps/image")}
    steps = tio.Steps(dataset(tmp_path, [4], features), {"goal": goal, "steps/number": goal})

    def goals(batch_size, **options):
        loader = tio.Loader(Subset(steps, [1] * 90), batch_size, **options)
        samples = [sample for batch in loader for sample in unbatched(batch)]
        for sample in samples:
            assert sample["goal"] == [pixels(0, sample["steps"]["number"][0]).tolist()]
            assert sample["steps"]["image"] == pixels(0, 1).tolist()
        return [sample["steps"]["number"][0] for sample in samples]

    assert goals(90, seed=1) == goals(7, seed=1, num_workers=2) != goals(90, seed=2)
    torch.manual_seed(0)
    assert np.bincount(steps[[1] * 600]["steps"]["number"][:, 0]) == pytest.approx(
        [0, 200, 200, 200], abs=45
    )


def test_a_missing_camera_gives_its_default_and_is_not_valid(tmp_path):
    blank = {"steps/image": strings(png(pixels(2, 0)), b"")}
    payloads = [payload(0, 2), payload(1, 2, without=["steps/image"]), payload(2, 2, **blank)]
    camera = tio.VarLen(tio.Image(size=10, default=7))
    features = {"steps/image": camera, "steps/number": tio.VarLen("int64")}
    episodes = tio.TFRecordDataset(write(tmp_path / "part", payloads), features)
    for prepare in (None, dict):
        batch = tio.Steps(episodes, {"steps/image": [-1, 0]}, prepare=prepare)[:]
        assert batch["window"]["valid"]["steps/image"].int().tolist() == [
            [0, 1], [1, 1], [0, 0], [0, 0], [0, 1], [1, 0]
        ]  # fmt: skip
        assert (batch["steps/image"][2:4] == 7).all() and (batch["steps/image"][5, 1] == 7).all()
        assert np.array_equal(batch["steps/image"][5, 0], pixels(2, 0))


def test_a_repeated_frame_is_decoded_once(tmp_path, monkeypatch):
    steps = tio.Steps(dataset(tmp_path, [5]), {"steps/image": [-3, -2, -1, 0, 0]})
    decoded, decode, whole = [], images.reference.decode, []
    monkeypatch.setattr(images.reference, "decode", lambda *a: decoded.append(a) or decode(*a))
    batch = images.decode
    monkeypatch.setattr(images, "decode", lambda views: whole.extend(views) or batch(views))
    frames = steps[[0, 1, 4]]["steps"]["image"]
    shown = [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [1, 2, 3, 4, 4]]
    assert frames.tolist() == [[pixels(0, step).tolist() for step in row] for row in shown]
    assert len(decoded) == 5
    assert np.shares_memory(frames.numpy(), whole[0].out)  # And straight into the batch.


@pytest.mark.parametrize("indices", [[1, 2, 3], [0, 1, 2]], ids=["in place", "repeated"])
def test_frames_of_a_window_share_a_crop_and_keep_their_strides(tmp_path, indices):
    path = write(tmp_path / "part", [example(frame=strings(*[png(pixels(0, 0, 40))] * 4))])
    spec = tio.VarLen(tio.Image(size=8, crop=tio.Crop.random(), channels_last=True))
    steps = tio.Steps(tio.TFRecordDataset(path, {"frame": spec}), {"frame": [-1, 0]}, group=None)
    frames = steps[indices]["frame"]
    assert torch.equal(frames[:, 0], frames[:, 1]) and not torch.equal(frames[0], frames[1])
    assert frames.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


def test_an_rlds_folder_gives_windows_of_its_episodes(engine):
    episodes = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/rlds", "train")
    windows = {
        "steps/observation/image": [-1, 0],
        "steps/instruction": [2],
        "steps/is_last": [0, 1],
    }
    check(tio.Steps(episodes, windows, edge="zero"), cut(plain(list(episodes)), windows, "zero"))


@pytest.mark.parametrize("name", ["nested", "deep", "free"])
@pytest.mark.parametrize("edge", ["repeat", "zero"])
def test_steps_that_can_only_be_decoded_together_have_windows(name, edge):
    episodes = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/sequence", "train", select=[name])
    wholes, windows = [{"steps": plain(whole)} for whole in episodes], {f"steps/{name}": [-1, 0]}
    expected = [sample["steps"][name] for sample in cut(wholes, windows, edge)]
    steps = tio.Steps(episodes, {name: [-1, 0]}, group=None, edge=edge)
    assert len(expected) >= 3 and [plain(sample[name]) for sample in steps] == expected
    assert plain(steps[::-1][name]) == expected[::-1]
    assert plain(steps.column(name)) == [window[1] for window in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": {"steps/acton": [0]}}, 'Did you mean "steps/action"'),
        ({"windows": {"number": [0]}}, 'Did you mean "steps/number"'),
        ({"windows": {"id": [0]}}, '"id" is not per step'),
        ({"windows": {"steps": {"action": [0]}}}, "full paths"),
        ({"windows": {"steps/action": 16}}, r"range\(16\), not 16"),
        ({"windows": {"steps/action": []}}, "one or more integers"),
        ({"windows": {"steps/action": [0.5]}}, "one or more integers"),
        (
            {"windows": {"steps/action": lambda t, n: range(t + 1)}},
            "2 offsets for step 1 of 3, but 1",
        ),
        ({"windows": {"steps/action": goal}, "edge": "drop"}, "is random"),
        ({"edge": "pad"}, 'edge must be "repeat"'),
        ({"edge": {"steps/action": "zero"}}, "has no window"),
        ({"group": "step"}, 'under "step/".*id, steps/action'),
    ],
)
def test_bad_arguments_are_explained(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tio.Steps(dataset(tmp_path, [3]), **options)[:]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (
            {"steps/action": tio.VarLen("float32")},
            r'record 1 .* 3 steps of "steps/number", but 6 of "steps/action"',
        ),
        ({"steps/action": tio.VarLen("float32", (4,))}, "record 1 .* needs a multiple of 4"),
        ({"steps/action": tio.VarLen("int64", (2,))}, "record 0 .* is stored as float_list"),
        (
            {"steps/imag": tio.VarLen(tio.Image())},
            'record 1 .* Did you mean "steps/image".*default',
        ),
        ({"window": tio.Fixed("int64", key="id")}, 'A feature is named "window"'),
    ],
)
def test_features_that_do_not_fit_are_explained(tmp_path, features, message):
    with pytest.raises((tio.FeatureError, ValueError), match=message):
        tio.Steps(dataset(tmp_path, [0, 3], {"steps/number": tio.VarLen("int64"), **features}))


def test_specs_that_name_nothing_do_not_pass_for_empty_episodes(tmp_path):
    with pytest.warns(UserWarning, match='No episode has any steps.*Did you mean "steps/number"'):
        assert len(tio.Steps(dataset(tmp_path, [3], {"steps/numbr": tio.VarLen("int64")}))) == 0


def test_only_plain_episodes_are_taken(tmp_path):
    with pytest.raises(ValueError, match="prepare= for episodes"):
        tio.Steps(dataset(tmp_path, [3], SMALL, transform=dict))
    with pytest.raises(TypeError, match="dict of specs"):
        tio.Steps(dataset(tmp_path, [3], bytes))
    with pytest.raises(TypeError, match="not TFRecordStream"):
        tio.Steps(tio.TFRecordStream(tmp_path, SMALL))
