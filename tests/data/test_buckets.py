import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import torchrec_io as tio

LIMITS = st.sampled_from([(40, None), (None, 3), (100, 4), (1000, None)])


@given(st.lists(st.integers(0, 40), max_size=60), LIMITS)
def test_each_index_comes_once_within_the_limits(lengths, limits):
    max_tokens, batch_size = limits
    sampler = tio.BucketSampler(lengths, max_tokens=max_tokens, batch_size=batch_size)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(n for batch in batches for n in batch) == list(range(len(lengths)))
        for batch in batches:
            assert 0 < len(batch) <= (batch_size or len(lengths))
            assert max_tokens is None or len(batch) * max(lengths[n] for n in batch) <= max_tokens


@pytest.mark.parametrize("limit", [{"max_tokens": 32_768}, {"batch_size": 32}])
def test_batches_need_little_padding_and_change_each_epoch(limit):
    lengths = np.random.default_rng(0).lognormal(np.log(350), 1.2, 20_000).clip(1, 8192).astype(int)
    sampler = tio.BucketSampler(lengths, **limit)
    first, second = ([frozenset(batch) for batch in sampler] for _ in range(2))
    assert lengths.sum() > 0.9 * sum(len(b) * lengths[list(b)].max() for b in first)
    assert len(set(first) & set(second)) < len(first) / 10
    longest = [lengths[list(batch)].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.2


def test_the_seed_and_the_epoch_decide_the_batches_under_either_loader():
    def make(seed=0):
        return tio.BucketSampler([n % 7 for n in range(50)], batch_size=4, seed=seed)

    def epochs(kind, sampler):
        loader = kind(range(50), batch_sampler=sampler)
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    first, second = epochs(tio.Loader, make())
    assert [first, second] == epochs(DataLoader, make()) != epochs(DataLoader, make(seed=1))
    (fixed := make()).set_epoch(1)
    assert epochs(DataLoader, fixed) == [second, second] != [first, first]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 900, 5], {"max_tokens": 100}, "Sample 1 has the length 900, over max_tokens=100"),
        ([3], {}, "Give max_tokens, batch_size or both"),
        ([3], {"batch_size": 0}, "batch_size must be a positive integer"),
        ([1.5], {"batch_size": 2}, "one whole number for each sample"),
        ([-1], {"batch_size": 2}, "none negative"),
    ],
)
def test_bad_arguments_are_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        tio.BucketSampler(lengths, **options)
