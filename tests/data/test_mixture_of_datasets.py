import json
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import torchrec_io as tio
from tests.data.test_randomness import draw, draws
from tests.data.test_stream import by_workers
from tests.support import ID, id_batches, ids, numbered, plain
from torchrec_io.data.loading import map_feed

ALL = list(range(101))
STOPS = pytest.mark.parametrize("stop", ["longest", "shortest", "never"])


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path, [20, 20, 61])


def mix(paths, stop="longest", seed=0, features=ID, **options):
    small, large = (tio.TFRecordDataset(f, features, **options) for f in (paths[:2], paths[2]))
    return tio.Mixture([Subset(small, range(40)), large], [3, 1], seed=seed, stop=stop)


def test_longest_gives_each_sample_once_in_a_new_order_each_epoch(paths):
    features = ID | {"tokens": tio.VarLen("int64")}
    loader = tio.Loader(mix(paths, features=features), 16)
    batches = plain(list(loader))
    assert len(loader) == len(batches) == 7
    pairs = [pair for b in batches for pair in zip(b["id"], b["tokens"], strict=True)]
    assert sorted(pairs) == [(i, [i] * (i % 4)) for i in ALL]
    first = [i for i, _ in pairs]
    assert 29 <= sum(i < 40 for i in first[:40]) <= 31
    assert ids(loader) != first == ids(mix(paths)) != ids(mix(paths, seed=1))


def test_weights_count_samples_and_each_lap_is_a_new_permutation(paths):
    small = [i for i in ids(islice(tio.Loader(mix(paths, "never"), 100), 40)) if i < 40]
    assert abs(len(small) - 3000) <= 2
    assert sorted(small[:40]) == sorted(small[40:80]) == list(range(40))
    assert small[:40] != small[40:80]
    seen = ids(loader := tio.Loader(mix(paths, "shortest"), 1))
    assert set(range(40)) < set(seen) and seen[-1] < 40 and len(seen) == len(loader) < 56
    with pytest.raises(TypeError, match="no fixed length"):
        len(mix(paths, "never"))


@STOPS
def test_two_ranks_resume_as_three_with_the_same_samples_and_numbers(paths, stop):
    def steps(ranks, state=None, **mode):
        mixture = mix(paths, stop, transform=draw)
        options = {"world_size": ranks, "drop_last": True, **mode}
        loaders = [tio.Loader(mixture, 12 // ranks, rank=r, **options) for r in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(state))
        for step in islice(zip(*loaders, strict=True), 4 if state else 5):
            (shared,) = {json.dumps(loader.state_dict()) for loader in loaders}
            yield ids(step), draws(step), shared

    unbroken = list(steps(2))
    assert len(unbroken) >= 4
    assert list(steps(3, unbroken[0][-1])) == unbroken[1:]
    assert list(steps(1, unbroken[0][-1], num_workers=2)) == unbroken[1:]


def test_a_stock_dataloader_shards_it_over_workers_and_ranks(paths, monkeypatch):
    assert sorted(ids(DataLoader(mix(paths), 8, num_workers=2))) == ALL
    monkeypatch.setenv("WORLD_SIZE", "3")
    per_rank = []
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        per_rank.append(by_workers(mix(paths), 2))
    assert list(map(len, per_rank)) == [34] * 3
    assert {i for batches in per_rank for (i,) in batches} == set(ALL)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("workers", [0, 2])
def test_beside_a_stream_a_dataset_is_sharded_as_that_is(paths, batch_size, workers):
    def load(rank):
        options = {"rank": rank, "world_size": 2, "balance": "none", "batch_size": batch_size}
        members = [tio.TFRecordDataset(paths[2], ID), tio.TFRecordStream(paths[:2], ID, **options)]
        return tio.Loader(tio.Mixture(members, [1, 1]), 4, num_workers=workers)

    loader = load(1)
    steps = [(ids([batch]), json.dumps(loader.state_dict())) for batch in loader]
    assert sorted(ids(load(0)) + [i for batch, _ in steps for i in batch]) == ALL
    for done in (3, 8):
        (resumed := load(1)).load_state_dict(json.loads(steps[done - 1][1]))
        assert id_batches(resumed) == [batch for batch, _ in steps[done:]]


def test_another_mixtures_state_is_refused(paths):
    state = tio.Loader(mix(paths), 4).state_dict()
    for other, message in [(mix(paths[::-1]), "other data"), (mix(paths, seed=2), "seed=0, not 2")]:
        with pytest.raises(ValueError, match=message):
            tio.Loader(other, 4).load_state_dict(state)
    with pytest.raises(TypeError, match="takes TFRecordStreams"):
        tio.Mixture(["data/train-*"], [1])


def scheduled(weights, **options):
    mixture = tio.Mixture([range(30), range(100, 107)], weights, stop="never")
    return tio.Loader(mixture, 10, **options)


def values(loader, steps):
    return [n for batch in islice(loader, steps) for n in batch.tolist()]


def test_a_schedule_changes_the_weights_and_each_member_goes_on_where_it_was():
    seen = values(scheduled({0: [3, 1], 45: [0, 1], 60: [1, 0], 80: [1, 1]}), 12)
    assert seen[:45] == values(scheduled([3, 1]), 5)[:45]
    assert min(seen[45:60]) >= 100 > max(seen[60:80])
    assert 19 <= sum(n < 100 for n in seen[80:]) <= 21
    for is_first, weights in [(True, [1, 0]), (False, [0, 1])]:
        own = [n for n in seen if (n < 100) == is_first]
        assert own == values(scheduled(weights), 12)[: len(own)]


def test_a_schedule_counts_the_samples_of_all_ranks():
    weights = {0: [1, 0], 25: [0, 1]}
    ranks = [values(scheduled(weights, rank=rank, world_size=2), 2) for rank in range(2)]
    whole = values(scheduled(weights), 4)
    assert ranks == [whole[:10] + whole[20:30], whole[10:20] + whole[30:]]


def test_a_state_loads_under_any_schedule_that_agrees_so_far():
    values(saver := scheduled({0: [3, 1], 20: [1, 1], 90: [5, 1]}), 4)
    annealed = {0: [3, 1], 10: [3, 1], 20: [1, 1], 40: [0, 1]}
    (loader := scheduled(annealed)).load_state_dict(json.loads(json.dumps(saver.state_dict())))
    assert values(loader, 2) == values(scheduled(annealed), 6)[40:]
    for other in [[3, 1], {0: [3, 1], 20: [1, 1], 39: [0, 1]}, {0: [3, 1], 21: [1, 1]}]:
        with pytest.raises(ValueError, match=r"weights=\{0: \[3.0, 1.0\], 20: \[1.0, 1.0\]\}, not"):
            scheduled(other).load_state_dict(saver.state_dict())
    values(saver := scheduled([3, 1]), 2)
    scheduled(annealed).load_state_dict(saver.state_dict())


@pytest.mark.parametrize(
    ("weights", "stop", "message"),
    [
        ({5: [1, 1]}, "never", "from 0 on"),
        ({"0": [1, 1]}, "never", "from 0 on"),
        ({0: [1, 1], 5: [1]}, "never", "cannot have 1 weights"),
        ({0: [1, 1], 5: [0, 0]}, "never", "must be positive"),
        ({0: [1, 1], 5: [1, 2]}, "longest", 'stop="never"'),
    ],
)
def test_a_bad_schedule_is_refused(weights, stop, message):
    with pytest.raises(ValueError, match=message):
        tio.Mixture([range(3), range(3)], weights, stop=stop)


def test_a_batch_spans_the_stretches_in_which_a_long_members_order_is_worked_out(paths):
    long = [{"id": torch.tensor(n)} for n in range(101, 20_000)]
    mixture = tio.Mixture([tio.TFRecordStream(paths, ID), long], [1, 1])
    seen = ids(tio.Loader(mixture, 3000, threads=0))
    assert sorted(seen) == list(range(20_000))
    assert seen == ids(tio.Loader(mixture, 4096, threads=0))


def test_single_samples_are_read_16_at_a_time_however_the_order_is_cut(monkeypatch):
    sizes = []

    class Foreign(list):
        def __getitems__(self, indices):
            sizes.append(len(indices))
            return indices

    monkeypatch.setattr(map_feed, "_ORDER_AT_ONCE", 40)
    list(tio.Loader(tio.Mixture([Foreign(range(96))], [1]), None, threads=0))
    assert sizes == [16] * 6
