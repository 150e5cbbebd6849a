import tempfile
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchrec_io as tio
from tests.data.steps.episodes import FEATURES, SMALL, cut, dataset, episode, places, unbatched
from tests.data.steps.test_prepare import relabel, relabelled
from tests.data.steps.test_windows import LENGTHS, NAMES, check, windows_and_edges
from tests.support import FIXTURES, plain

pytestmark = pytest.mark.filterwarnings('ignore:With edge="drop"')

ENDS = st.none() | st.integers(-8, 8)
SLICES = st.builds(slice, ENDS, ENDS, st.none() | st.integers(1, 3))
ANSWERS = SLICES | st.booleans() | st.lists(st.booleans(), min_size=7, max_size=7)


def chosen(answer, n):
    """Return the steps that an answer of `keep` stands for."""
    if isinstance(answer, slice):
        return list(range(n))[answer]
    return [t for t in range(n) if (answer[t] if isinstance(answer, list) else answer)]


@settings(max_examples=60)
@given(LENGTHS, windows_and_edges(NAMES), st.lists(ANSWERS, min_size=4, max_size=4), st.booleans())
def test_trimming_equals_indexing_the_trimmed_episodes(lengths, shape, answers, prepares):
    def keep(whole):
        e, n = abs(int(whole["steps"]["number"][0])) // 1000, len(whole["steps"]["number"])
        return answers[e][:n] if isinstance(answers[e], list) else answers[e]

    wholes = [(relabelled if prepares else episode)(e, n) for e, n in enumerate(lengths)]
    kept = [chosen(answer, n) for answer, n in zip(answers, lengths, strict=False)]
    trimmed = [
        whole | {"steps": {name: [v[t] for t in own] for name, v in whole["steps"].items()}}
        for whole, own in zip(wholes, kept, strict=True)
    ]
    options = {"edge": shape[1], "keep": keep, "prepare": relabel if prepares else None}
    with tempfile.TemporaryDirectory() as folder:
        episodes = dataset(Path(folder), lengths)
        steps, expected = tio.Steps(episodes, shape[0], trim=True, **options), cut(trimmed, *shape)
        check(steps, expected)
        where = [(s["window"]["episode"], s["window"]["step"]) for s in expected]
        numbers = [trimmed[e]["steps"]["number"][t] for e, t in where]
        assert steps.column("steps/number").tolist() == numbers
        untrimmed = [
            s for s in cut(wholes, *shape) if s["window"]["step"] in kept[s["window"]["episode"]]
        ]
        check(tio.Steps(episodes, shape[0], **options), untrimmed)


def test_window_functions_count_the_trimmed_steps(tmp_path):
    windows = {"steps/number": lambda t, n: [0, n - 1 - t]}
    steps = tio.Steps(dataset(tmp_path, [5]), windows, keep=lambda _: slice(1, -1), trim=True)
    assert steps[:]["steps"]["number"].tolist() == [[1, 3], [2, 3], [3, 3]]


def test_each_episode_with_a_sample_gives_k_drawn_evenly(tmp_path):
    steps = tio.Steps(
        dataset(tmp_path, [6, 0, 1, 3], SMALL),
        {"steps/number": [0, 1]},
        edge="drop",
        keep=lambda whole: whole["steps"]["number"] != 2,
        per_episode=2000,
    )
    found = places(tio.Loader(steps, 500))
    assert [e for e, _ in found] == steps.column("id").tolist() == [0] * 2000 + [3] * 2000
    expected = {(0, 0): 500, (0, 1): 500, (0, 3): 500, (0, 4): 500, (3, 0): 1000, (3, 1): 1000}
    assert Counter(found) == pytest.approx(expected, abs=80)
    with pytest.raises(ValueError, match="without per_episode"):
        steps.column("steps/number")


def test_random_clips_repeat_on_any_threads_workers_and_ranks_and_after_a_resume(tmp_path):
    episodes = dataset(tmp_path, [30] * 6, SMALL)
    steps = tio.Steps(episodes, {"steps/number": [0, 2]}, edge="drop", per_episode=2)

    def loader(data=steps, **options):
        return tio.Loader(data, 2, shuffle=True, seed=3, **options)

    unbroken = loader(threads=1)
    first, second = places(unbroken), places(unbroken)
    assert sorted(first) != sorted(second)
    assert places(loader(threads=3)) == places(loader(num_workers=2)) == first
    shares = [places(loader(rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(pair for share in shares for pair in share) == sorted(first)
    stopped, resumed = loader(), loader()
    before = places(islice(stopped, 2))
    resumed.load_state_dict(stopped.state_dict())
    assert before + places(resumed) + places(resumed) == first + second
    for sample in steps:
        e, t = int(sample["id"]), int(sample["window"]["step"])
        assert sample["steps"]["number"].tolist() == [1000 * e + t, 1000 * e + t + 2]


def test_a_state_does_not_load_after_other_steps_are_trimmed(tmp_path):
    episodes = dataset(tmp_path, [4, 4], SMALL)
    one, other = (
        tio.Loader(tio.Steps(episodes, keep=lambda _, part=part: part, trim=True), 2)
        for part in (slice(1, None), slice(-1))
    )
    next(iter(one))
    with pytest.raises(ValueError, match="data"):
        other.load_state_dict(one.state_dict())


def test_dropping_warns_once_of_the_episodes_that_it_empties(tmp_path):
    episodes, windows = dataset(tmp_path, [2, 0, 5, 1, 4], SMALL), {"steps/number": range(3)}
    with pytest.warns(UserWarning, match="2 of 4 episodes give no sample") as caught:
        assert len(list(tio.Steps(episodes, windows, edge="drop"))) == 5
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):  # What keep rejects is no surprise.
        tio.Steps(episodes, windows, edge="drop", keep=lambda e: len(e["steps"]["number"]) > 2)


def test_a_list_names_the_per_step_features(tmp_path):
    features = {
        "frames": tio.VarLen("int64", key="steps/number"),
        "last": tio.VarLen("int64", key="steps/number"),
        "tags": tio.VarLen("float32", key="steps/action"),
    }
    steps = tio.Steps(
        dataset(tmp_path, [2], features),
        {"last": [9], "twice": [0, 1]},
        group=["frames", "twice"],
        prepare=lambda whole: whole | {"twice": 2 * whole["frames"]},
    )
    sample = plain(steps[0])
    del sample["window"]
    assert sample == {"frames": 0, "last": [1], "tags": [0, 0.5, 0, 1.5], "twice": [0, 2]}


def test_a_tfds_video_gives_clips():
    videos = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/video", "train")
    clips = tio.Steps(videos, {"video": [0, 1]}, group=["video"], edge="drop", per_episode=1)
    assert len(clips) == sum(len(each["video"]) > 1 for each in videos) > 0
    for clip in clips:
        e, t = int(clip["window"]["episode"]), int(clip["window"]["step"])
        assert torch.equal(clip["video"], videos[e]["video"][t : t + 2])


def test_a_tfds_step_has_its_own_stored_shape():
    episodes = tio.TFRecordDataset.from_tfds(FIXTURES / "tfds/sequence", "train", select=["free"])
    expected = [step.tolist() for episode in episodes for step in episode["free"]]
    steps = tio.Steps(episodes, group=["free"])
    assert [step["free"].tolist() for step in steps] == expected != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_episode": 0}, "positive integer, not 0"),
        ({"per_episode": 1.5}, "positive integer, not 1.5"),
        ({"keep": lambda _: slice(None, None, -1)}, "record 0.*goes backwards"),
        ({"keep": lambda _: slice(0.5)}, r"2 steps, but returned slice\(None, 0.5"),
        ({"group": ["steps/number", "steps/acton"]}, 'Did you mean "steps/action"'),
        ({"group": ["id"]}, '"id", which is no VarLen'),
        ({"group": []}, "no VarLen or FeatureList among"),
        ({"group": [1]}, "list of full paths"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tio.Steps(dataset(tmp_path, [2], FEATURES), **options)


def test_no_chunk_of_real_bridge_data_holds_the_step_that_octo_drops(corpus):
    folder, names = corpus / "octo-models__octo/bridge_dataset", ["steps/action", "steps/is_last"]
    episodes = tio.TFRecordDataset.from_tfds(folder, "all", select=names)
    windows = dict.fromkeys(names, range(4))
    batch = tio.Steps(episodes, windows, keep=lambda _: slice(-1), trim=True)[:]
    wholes = [{"steps": {k: v[:-1].tolist() for k, v in e["steps"].items()}} for e in episodes]
    assert unbatched(batch) == cut(wholes, windows) and not batch["steps"]["is_last"].any()
