import pytest
from torch.utils.data import DataLoader, DistributedSampler

import torchrec_io as tio
from tests.data.steps.episodes import SMALL, cut, dataset, episode, places, unbatched
from tests.support import plain

LENGTHS = [5, 0, 1, 9, 3, 6]
WINDOWS = {"steps/image": [-1, 0], "steps/action": range(3)}


def not_the_second(whole):
    return whole["steps"]["number"] % 1000 != 1


def add_one(whole):
    return whole | {"one": 1}


@pytest.mark.parametrize("start", [None, "fork", "forkserver", "spawn"])
def test_a_stock_dataloader_gives_the_samples(tmp_path, start):
    steps = tio.Steps(dataset(tmp_path, LENGTHS), WINDOWS, prepare=add_one)
    loader = DataLoader(steps, 5, num_workers=int(bool(start)), multiprocessing_context=start)
    expected = cut([add_one(episode(e, n)) for e, n in enumerate(LENGTHS)], WINDOWS)
    assert [sample for batch in loader for sample in unbatched(batch)] == expected


def test_transformed_samples_batch_as_others_do(tmp_path):
    episodes = dataset(tmp_path, LENGTHS)
    for windows in (None, WINDOWS | {"steps/text": [0, 1]}):
        batch = next(iter(DataLoader(tio.Steps(episodes, windows, transform=dict), 9)))
        assert plain(batch) == plain(tio.Steps(episodes, windows)[:9])


@pytest.mark.parametrize("options", [{"threads": 3}, {"num_workers": 2}], ids=str)
def test_an_epoch_gives_each_kept_step_once_over_workers_and_ranks(tmp_path, options):
    steps = tio.Steps(dataset(tmp_path, [*LENGTHS, 6]), WINDOWS, keep=not_the_second)
    expected = [(e, t) for e, n in enumerate([*LENGTHS, 6]) for t in range(n) if t != 1]
    ranks = [tio.Loader(steps, 2, shuffle=True, rank=r, world_size=5, **options) for r in range(5)]
    found = [place for loader in ranks for place in places(loader)]
    assert sorted(found) == expected != found
    stock = [DataLoader(steps, 2, sampler=DistributedSampler(steps, 5, r)) for r in range(5)]
    assert sorted(place for loader in stock for place in places(loader)) == expected


def test_a_state_fits_only_the_same_samples(tmp_path):
    episodes = dataset(tmp_path, LENGTHS, SMALL)
    loader = tio.Loader(tio.Steps(episodes, keep=not_the_second), 4, shuffle=True)
    everything = places(loader)
    loader = tio.Loader(tio.Steps(episodes, keep=not_the_second), 4, shuffle=True)
    next(iter(loader))
    again = tio.Loader(
        tio.Steps(episodes, {"steps/action": [1]}, keep=not_the_second), 4, shuffle=True
    )
    again.load_state_dict(loader.state_dict())
    assert places(again) == everything[4:]
    as_many = tio.Steps(episodes, keep=lambda e: e["steps"]["number"] % 1000 != 2)
    with pytest.raises(ValueError, match="data"):
        tio.Loader(as_many, 4, shuffle=True).load_state_dict(loader.state_dict())
