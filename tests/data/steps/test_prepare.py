import os
import pickle
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import torchrec_io as tio
from tests.data.steps.episodes import SMALL, cut, dataset, episode, places, unbatched
from tests.data.steps.test_windows import LENGTHS, check, windows_and_edges
from tests.support import plain

pytestmark = pytest.mark.filterwarnings('ignore:With edge="drop"')
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps what was prepared")


def relabel(whole):
    """Changes in place, adds, renames, and changes some features only in some episodes."""
    steps = whole["steps"]
    steps["action"] -= steps["action"][-1].clone()
    steps["to_go"] = steps["number"].flip(0).cumsum(0).flip(0)
    if whole["id"] % 2:
        steps["number"] = -steps["number"]
        steps["text"][-1] = "last"
    steps["shout"] = [text.upper() for text in steps["text"]]
    return {"steps": steps, "name": f"episode {whole['id']}", "length": len(steps["text"])}


def relabelled(e, n):
    steps = episode(e, n)["steps"]
    steps["action"] = [[0, t - (n - 1)] for t in range(n)]
    steps["to_go"] = [sum(steps["number"][t:]) for t in range(n)]
    if e % 2 and n:
        steps["number"], steps["text"][-1] = [-number for number in steps["number"]], "last"
    steps["shout"] = [text.upper() for text in steps["text"]]
    return {"steps": steps, "name": f"episode {e}", "length": n}


@settings(max_examples=30)
@given(LENGTHS, windows_and_edges([f"steps/{name}" for name in relabelled(0, 0)["steps"]]))
def test_windows_are_cut_from_prepared_episodes(lengths, chosen):
    with tempfile.TemporaryDirectory() as folder:
        steps = tio.Steps(
            dataset(Path(folder), lengths), chosen[0], edge=chosen[1], prepare=relabel
        )
        check(steps, cut([relabelled(e, n) for e, n in enumerate(lengths)], *chosen))


@pytest.mark.parametrize("fills_after", [0, 2])
def test_a_full_disk_costs_only_time(tmp_path, monkeypatch, fills_after):
    lengths, windows = [3, 1, 4, 2, 5], {"steps/action": [0, 1], "steps/text": [1]}
    steps = tio.Steps(dataset(tmp_path, lengths), windows, prepare=relabel)
    for index in range(0, 4 * fills_after, 4):
        steps[index]
    monkeypatch.setattr(os, "fstatvfs", lambda _: SimpleNamespace(f_bavail=1, f_blocks=100))
    check(steps, cut([relabelled(e, n) for e, n in enumerate(lengths)], windows))


@on_linux
def test_an_episode_is_prepared_when_needed_and_then_never_again(tmp_path):
    def prepare(whole):
        assert set(whole["steps"]) == {"action", "number", "text"}
        with open(tmp_path / "calls", "a") as log:
            print(int(whole["id"]), file=log)
        return relabel(whole)

    def calls():
        found = Counter((tmp_path / "calls").read_text().split())
        (tmp_path / "calls").write_text("")
        return found

    steps = tio.Steps(dataset(tmp_path / "data", [4] * 20), prepare=prepare)
    assert calls() == {"0": 1}
    first = plain(list(tio.Loader(steps, 8, shuffle=True, num_workers=1)))
    assert calls() == {str(e): 1 for e in range(20)}
    for options in ({"num_workers": 2}, {"threads": 2}):
        assert plain(list(tio.Loader(steps, 8, shuffle=True, **options))) == first
    assert not calls()


def test_a_pickled_copy_prepares_for_itself(tmp_path):
    steps = tio.Steps(dataset(tmp_path, [3, 2]), prepare=relabel)
    expected, copy = plain(steps[:]), pickle.loads(pickle.dumps(steps))
    del steps
    assert plain(copy[:]) == expected


def test_keep_chooses_episodes_and_steps_and_windows_see_the_rest(tmp_path):
    seen = []

    def keep(whole):
        seen.append(whole["name"])
        return whole["name"] != "episode 2" and whole["steps"]["action"][:, 1] % 2 == 0

    lengths, windows = [5, 0, 3, 70, 1], {"steps/number": [-1, 0]}
    for edge in ("repeat", "drop"):
        steps = tio.Steps(
            dataset(tmp_path, lengths), windows, edge=edge, prepare=relabel, keep=keep
        )
        expected = [
            sample
            for sample in cut([relabelled(e, n) for e, n in enumerate(lengths)], windows, edge)
            if sample["window"]["episode"] != 2 and sample["steps"]["action"][1] % 2 == 0
        ]
        check(steps, expected)
        assert plain(steps.column("steps/to_go")) == [s["steps"]["to_go"] for s in expected]
        assert plain(steps.column("steps/number")) == [s["steps"]["number"][1] for s in expected]
        assert steps.column("name") == [s["name"] for s in expected]
    assert seen == [f"episode {e}" for e in (0, 2, 3, 4)] * 2


def test_a_column_has_a_row_for_each_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrec_io.data.steps.dataset._STEPS_AT_ONCE", 4)
    episodes = dataset(tmp_path, [3, 0, 4])
    steps = tio.Steps(episodes, {"steps/action": [0, 1]})
    assert steps.column("steps/action").tolist() == [[e, t + 0.5] for e, t in places([steps[:]])]
    assert steps.column("id").tolist() == [0] * 3 + [2] * 4
    assert steps.column("steps/text") == [s["steps"]["text"] for s in unbatched(steps[:])]
    assert tio.Steps(episodes, keep=lambda _: False).column("steps/action").shape == (0, 2)
    with pytest.raises(ValueError, match="holds images"):
        steps.column("steps/image")
    with pytest.raises(ValueError, match='Did you mean "steps/action"'):
        steps.column("action")


@pytest.mark.parametrize("at_once", [2, 100])
def test_a_column_that_cannot_be_stacked_names_the_episode(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr("torchrec_io.data.steps.dataset._STEPS_AT_ONCE", at_once)
    steps = tio.Steps(dataset(tmp_path, [3, 0, 0, 2], SMALL), prepare=tokenised)
    with pytest.raises(tio.FeatureError, match=r'part-002, record 1 .* "ids" has shape \(4,\)'):
        steps.column("ids")


def shorten_the_last(whole):
    whole["steps"]["action"] = whole["steps"]["action"][: 3 if whole["id"] < 2 else -1]
    return whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"prepare": shorten_the_last},
            r'part-002, record 0 .* 2 steps of "steps/action", but the episode has 3',
        ),
        (
            {"prepare": lambda e: e | {"steps": {"next": e["steps"]["number"][1:]}}},
            '2 steps of "steps/next"',
        ),
        ({"prepare": lambda e: None}, "must return the episode"),
        ({"prepare": lambda e: e | {"window": 1}}, 'named "window"'),
        ({"prepare": lambda e: e | {"x": 1} if e["id"] else e}, '"x" for some episodes'),
        ({"prepare": lambda e: {"steps": {"image": e["steps"]["number"]}}}, "where the images"),
        ({"prepare": dict, "windows": {"steps/acton": [0]}}, 'Did you mean "steps/action"'),
        (
            {"keep": lambda e: np.ones(2, bool)},
            r"record 0 .* 3 steps, but returned bool of shape \(2,\)",
        ),
        ({"keep": lambda e: torch.arange(3)}, "returned int64"),
        ({"keep": lambda e: None}, "returned None"),
    ],
)
def test_bad_functions_are_explained(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tio.Steps(dataset(tmp_path, [3, 3, 3]), **options)[:]


def test_an_exception_from_prepare_names_the_episode(tmp_path):
    steps = tio.Steps(dataset(tmp_path, [1, 1], SMALL), prepare=lambda e: [e][e["id"]])
    with pytest.raises(IndexError) as raised:
        steps[1]
    assert (
        "episode 1, which is" in raised.value.__notes__[0]
        and "record 1" in raised.value.__notes__[0]
    )


def tokenised(whole):
    whole["ids"] = torch.arange(int(whole["id"]) + 1)
    whole["steps"]["ids"] = [torch.full((t + 1,), 7) for t in range(len(whole["steps"]["number"]))]
    return whole


@pytest.mark.parametrize("transform", [None, lambda sample: sample | {"more": 1}])
@pytest.mark.parametrize("mixed", [False, True])
def test_collate_pads_what_prepare_adds(tmp_path, transform, mixed):
    steps = tio.Steps(dataset(tmp_path, [2, 1], SMALL), prepare=tokenised, transform=transform)
    specs = {"ids": tio.VarLen("int64", pad=-1), "steps": {"ids": tio.VarLen("int64")}}
    data = torch.utils.data.ConcatDataset([steps]) if mixed else steps
    for make in (tio.Loader, torch.utils.data.DataLoader):
        (batch,) = make(data, 3, collate_fn=tio.Collate(features=specs))
        assert batch["ids"].tolist() == [[0, -1], [0, -1], [0, 1]]
        assert isinstance(batch["steps"]["ids"], tio.Ragged)
        assert plain(batch["steps"]["ids"]) == [[7], [7, 7], [7]]
    with pytest.raises(tio.FeatureError, match=r"Collate\(features=\)"):
        steps[:]
