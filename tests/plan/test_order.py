from collections import Counter

import numpy as np
import pytest

from torchrec_io.plan import order


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(1, 15) for d in (-1, 0, 1)}))
def test_a_permutation_has_every_position_once(size):
    assert sorted(order.permute(np.arange(size), size, order.hash64(size))) == list(range(size))


def test_any_part_can_be_computed_alone_even_of_ten_billion():
    positions = np.arange(10**10 - 1000, 10**10)
    values = order.permute(positions, 10**10, 7)
    assert len(set(values)) == 1000
    assert 0 <= values.min() < 10**8 < 99 * 10**8 < values.max() < 10**10
    assert order.permute(positions[500:503], 10**10, 7).tolist() == values[500:503].tolist()


@pytest.mark.parametrize(
    "shuffle", [order.shuffled, lambda n, key: order.permute(np.arange(n), n, key)]
)
def test_all_orders_are_about_equally_likely(shuffle):
    counts = Counter(tuple(shuffle(3, order.hash64(seed))) for seed in range(600))
    assert len(counts) == 6
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 20.5  # p = 0.001


def test_neighbours_land_far_apart():
    values = order.permute(np.arange(100_000), 100_000, 1)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    assert abs(np.corrcoef(values, np.arange(100_000))[0, 1]) < 0.02
