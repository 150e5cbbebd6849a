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
