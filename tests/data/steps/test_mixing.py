from collections import Counter
from itertools import islice

import pytest

import torchrec_io as tio
from tests.data.steps.episodes import SMALL, places, shards, unbatched


@pytest.fixture
def short_and_long(tmp_path):
    def goal(t, n):
        return [tio.rng().integers(n - t)]

    files = shards(tmp_path / "short", [2] * 6), shards(tmp_path / "long", [40, 50], first=100)
    return [tio.Steps(tio.TFRecordDataset(f, SMALL), {"steps/number": goal}) for f in files]


def test_equal_weights_give_equal_numbers_of_steps(short_and_long):
    loader = tio.Loader(tio.Mixture(short_and_long, [1, 1], stop="never"), 100)
    counts = Counter(e >= 100 for e, _ in places(islice(loader, 20)))
    assert counts[True] + counts[False] == 2000 and abs(counts[True] - 1000) < 70


def test_a_mixture_saved_on_two_ranks_resumes_on_three(short_and_long):
    def loaders(ranks):
        mixtures = [tio.Mixture(short_and_long, [1, 2], seed=5, stop="never") for _ in range(ranks)]
        return [
            tio.Loader(m, 12 // ranks, rank=r, world_size=ranks) for r, m in enumerate(mixtures)
        ]

    def run(ranks, count):
        each = [list(map(unbatched, islice(loader, count))) for loader in ranks]
        return [
            sorted(repr(s) for batch in step for s in batch) for step in zip(*each, strict=True)
        ]

    unbroken, two, three = run(loaders(2), 20), loaders(2), loaders(3)
    before = run(two, 7)
    for loader in three:
        loader.load_state_dict(two[0].state_dict())
    assert before + run(three, 13) == unbroken
