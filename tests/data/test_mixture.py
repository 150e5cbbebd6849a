import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.test_stream import by_workers
from tests.support import ID, example, floats, id_batches, ids, numbered, write


@pytest.fixture
def mix(tmp_path):
    paths = numbered(tmp_path, [20, 20, 61])

    def mix(stop="longest", seed=0, **options):
        streams = [
            tio.TFRecordStream(f, ID, shuffle=True, **options) for f in (paths[:2], paths[2])
        ]
        return tio.Mixture(streams, [3, 1], seed=seed, stop=stop)

    return mix


@pytest.mark.parametrize("workers", [0, 2])
def test_longest_gives_every_record_once(mix, workers):
    assert sorted(ids(DataLoader(mix(), 8, num_workers=workers))) == list(range(101))
    per_rank = [by_workers(mix(rank=r, world_size=3, balance="none"), workers) for r in range(3)]
    assert sorted(i for batches in per_rank for (i,) in batches) == list(range(101))


@pytest.mark.parametrize("stop", ["longest", "shortest"])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_ranks_stay_in_step(mix, stop, batch_size):
    mixtures = [mix(stop, rank=r, world_size=3, batch_size=batch_size) for r in range(3)]
    by_workers(mixtures[0], 2)  # An extra pass on one rank.
    (steps,) = {len(by_workers(mixture, 2)) for mixture in mixtures}
    assert stop == "shortest" or steps == len(mixtures[0])


def test_shortest_ends_with_a_stream_and_never_follows_the_weights(mix):
    seen = ids(mix("shortest"))
    assert set(range(40)) < set(seen) < set(range(101))
    small = [i for i in ids(islice(mix("never"), 4000)) if i < 40]
    assert 2900 < len(small) < 3100
    assert sorted(small[:40]) == sorted(small[40:80]) == list(range(40))
    assert small[:40] != small[40:80]


def test_the_order_follows_seed_and_epoch(mix):
    def order(seed, epoch):
        (mixture := mix(seed=seed)).set_epoch(epoch)
        return ids(mixture)

    assert order(0, 0) == order(0, 0) != order(1, 0) != order(1, 1)


@pytest.mark.parametrize("stop", ["longest", "shortest", "never"])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_exactly(mix, stop, workers):
    loader = tio.Loader(mix(stop), 16, num_workers=workers)
    steps = [(batch, json.dumps(loader.state_dict())) for batch in islice(loader, 9)]
    for done, (_, state) in enumerate(steps[:-1], 1):
        (resumed := tio.Loader(mix(stop), 16, num_workers=workers)).load_state_dict(
            json.loads(state)
        )
        assert id_batches(islice(resumed, 9 - done)) == id_batches(b for b, _ in steps[done:])


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, float("nan")]])
def test_bad_weights_are_refused(mix, weights):
    with pytest.raises(ValueError, match="eights"):
        tio.Mixture([mix(), mix()], weights)


def test_members_of_two_dtypes_get_advice_that_works(tmp_path):
    path = write(tmp_path / "data", [example(x=floats(1, 2))] * 8)

    def batch(*dtypes, **options):
        streams = [tio.TFRecordStream(path, {"x": tio.VarLen(t)}, **options) for t in dtypes]
        return next(iter(tio.Loader(tio.Mixture(streams, [1, 1]), 16)))["x"]

    with pytest.raises(tio.FeatureError, match="one dtype, in their specs or in a transform"):
        batch("float32", "float64")
    assert len(batch("float64", "float64")) == 16
    assert len(batch("float32", "float64", transform=lambda s: {"x": s["x"].float()})) == 16


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_mixture_goes_on_where_a_ranks_share_has_nothing(tmp_path, shuffle, workers):
    paths = numbered(tmp_path, [10] * 4)
    for rank in range(4):
        options = {"shuffle": shuffle, "rank": rank, "world_size": 4}
        stream = tio.TFRecordStream(paths, ID, filter=lambda sample: sample["id"] < 3, **options)
        loader = tio.Loader(tio.Mixture([stream], [1], stop="never"), 5, num_workers=workers)
        seen = ids(islice(loader, 20))
        assert len(seen) == 100 and set(seen) == {0, 1, 2}


def test_a_random_filter_keeps_its_weight_after_an_empty_lap(tmp_path):
    few, many = numbered(tmp_path, [2, 50])
    rare = tio.TFRecordStream(few, ID, filter=lambda sample: tio.rng().random() < 0.1)
    mixture = tio.Mixture([rare, tio.TFRecordStream(many, ID)], [1, 1], stop="never")
    assert 70 < sum(n < 2 for n in ids(islice(mixture, 200))) < 130


NOTHING = {
    "empty stream": lambda empty, full: tio.TFRecordStream(empty, ID),
    "empty dataset": lambda empty, full: tio.TFRecordDataset(empty, ID),
    "filter": lambda empty, full: tio.TFRecordStream(full, ID, filter=lambda sample: False),
}


@pytest.mark.parametrize("other", [tio.TFRecordStream, tio.TFRecordDataset])
@pytest.mark.parametrize("make", NOTHING.values(), ids=NOTHING)
def test_a_member_that_never_gives_a_sample_is_named(tmp_path, make, other):
    empty, full = numbered(tmp_path, [0, 200])
    with pytest.warns(UserWarning, match="Member 1 of the endless Mixture, <TFRecord") as caught:
        mixture = tio.Mixture([other(full, ID), make(empty, full)], [1, 1], stop="never")
        assert len(ids(islice(mixture, 300))) == 300
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"Member 0 .* No other member"):
        next(iter(tio.Mixture([make(empty, full)], [1], stop="never")))


@pytest.mark.parametrize("nested", [False, True])
def test_map_style_members_are_sharded_and_batched_as_the_stream_is(tmp_path, nested):
    first, *others = numbered(tmp_path, [14, 14, 14])
    seen = []
    for rank in range(2):
        stream = tio.TFRecordStream(
            first, ID, batch_size=3, drop_last=True, rank=rank, world_size=2
        )
        members = [tio.TFRecordDataset(path, ID) for path in others]
        members = [tio.Mixture(members, [1, 1])] if nested else members
        batches = id_batches(tio.Mixture([*members, stream], [1] * (len(members) + 1)))
        assert list(map(len, batches)) == [3] * 6
        seen += [n for batch in batches for n in batch]
    assert len(set(seen)) == len(seen)


def test_a_refused_state_names_only_what_differs(tmp_path):
    paths = numbered(tmp_path, [20, 20])

    def make(second=1, ranks=1, **options):
        sharding = {"rank": 0, "world_size": ranks}
        inner = [tio.TFRecordDataset(paths, ID), tio.TFRecordStream(paths[0], ID, **sharding)]
        stream = tio.TFRecordStream(paths[second], ID, **sharding, **options)
        members = [tio.Mixture(inner, [1, 1]), tio.Mixture([stream], [1])]
        return tio.Loader(tio.Mixture(members, [1, 1]), 4)

    next(iter(saver := make()))
    for loader, message in [
        (make(ranks=2), "with world_size=1, not 2. "),
        (make(shuffle=True), "with shuffle=False, not True in member 0 of member 1. "),
        (make(second=0), "other data in member 1 of the Mixture, "),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(saver.state_dict())
