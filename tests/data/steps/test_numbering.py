import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchrec_io.data.steps.selection import Numbering
from torchrec_io.data.steps.windows import window


@given(st.data(), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 150)), max_size=6))
def test_samples_are_numbered_in_order_with_or_without_a_mask(data, episodes):
    firsts, counts = np.array(episodes, np.int64).reshape(-1, 2).T
    offered = [(e, first + i) for e, (first, count) in enumerate(episodes) for i in range(count)]
    share = data.draw(st.sampled_from([0, 0.02, 0.5, 0.98, 1]))
    mask = np.random.default_rng(len(offered)).random(len(offered)) < share
    for given_mask, expected in (
        (None, offered),
        (mask, [*map(offered.__getitem__, mask.nonzero()[0])]),
    ):
        numbering = Numbering(firsts, counts, given_mask)
        assert list(zip(*numbering.locate(np.arange(len(numbering))), strict=True)) == expected


def test_the_nearest_step_stands_in_outside_the_episode():
    steps, inside = window(np.array([0, 2]), np.array([5, 3]), np.array([-1, 0, 1]))
    assert steps.tolist() == [[0, 0, 1], [1, 2, 2]]
    assert inside.tolist() == [[False, True, True], [True, True, False]]
