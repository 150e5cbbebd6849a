import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchrec_io.plan.blending import Blend, in_laps

members = st.lists(st.tuples(st.integers(0, 60), st.floats(0.01, 100)), min_size=1, max_size=5)


@given(members, st.sampled_from(["longest", "shortest", "never"]), st.integers(1, 40))
def test_any_stretch_agrees_with_the_whole(members, stop, size):
    sizes, weights = zip(*members, strict=True)
    blend = Blend(sizes, weights, stop, 7)
    total = min(blend.total, 500)
    owners, counts = blend.stretch(0, total)
    parts = [blend.stretch(at, min(at + size, total)) for at in range(0, total, size)]
    assert [n for part, _ in parts for n in part] == owners.tolist()
    assert [n for _, part in parts for n in part] == counts.tolist()
    given = np.bincount(owners, minlength=len(sizes))
    for member, count in enumerate(given):
        assert counts[owners == member].tolist() == list(range(count))
    if stop == "longest":
        assert given.tolist() == list(sizes)
    elif stop == "shortest" and min(sizes):
        assert np.flatnonzero(given >= sizes).tolist() == [owners[-1]]
    else:
        assert total == (500 if stop == "never" and max(sizes) else 0)


def test_the_proportions_hold_far_into_an_endless_mixture():
    blend = Blend([10, 10**9, 5], [1, 6, 3], "never", 7)
    owners, counts = blend.stretch(10**12, 10**12 + 1000)
    assert np.abs(np.bincount(owners) - [100, 600, 300]).max() <= 2
    assert abs(counts[owners == 0][0] - 10**11) <= 2
    assert blend.stretch(10**12 + 500, 10**12 + 1000)[1].tolist() == counts[500:].tolist()


def test_each_lap_is_a_permutation_of_its_own():
    for size in (9, 5000):
        first, second = in_laps(np.arange(2 * size), size, 7).reshape(2, -1).tolist()
        assert sorted(first) == sorted(second) == list(range(size))
        assert sorted(first) != first != second
