"""`Loader(sampler=, batch_sampler=)`. A stock DataLoader, or plain Python, says what is right."""

import json
import pickle
import random
from itertools import count, cycle, islice

import numpy as np
import pytest
import torch
from torch.utils import data

import torchrec_io as tio
from tests.support import ID, id_batches, ids, numbered

SIZE = 41
SHUFFLED = random.Random(0).sample(range(SIZE), SIZE)
SAMPLERS = {
    "sequential": lambda: data.SequentialSampler(range(SIZE)),
    "random": lambda: data.RandomSampler(range(SIZE)),
    "with a generator": lambda: data.RandomSampler(
        range(SIZE), True, 50, torch.Generator().manual_seed(5)
    ),
    "subset": lambda: data.SubsetRandomSampler(range(3, SIZE)),
    "weighted": lambda: data.WeightedRandomSampler(torch.arange(SIZE), SIZE),
    "list": lambda: SHUFFLED,
    "tensor": lambda: torch.tensor(SHUFFLED),
}
EACH = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
MODES = pytest.mark.parametrize("mode", [{"threads": 0}, {"threads": 3}, {"num_workers": 2}])


@pytest.fixture
def dataset(tmp_path):
    return tio.TFRecordDataset(numbered(tmp_path, [30, 0, 11]), ID)


def in_steps(loaders, steps=None):
    """Return the batches of all ranks, step by step."""
    wholes = [id_batches(islice(loader, steps)) for loader in loaders]
    return [w[step] for step in range(max(map(len, wholes))) for w in wholes if step < len(w)]


def flat(batches):
    return [n for batch in batches for n in batch]


def resumed(savers, loaders):
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(savers[-1].state_dict())))
    return loaders


@EACH
def test_ranks_agree_and_two_resume_as_three(dataset, make):
    def job(ranks):
        options = {"world_size": ranks, "balance": "none", "threads": 0}
        return [tio.Loader(dataset, 4, sampler=make(), rank=r, **options) for r in range(ranks)]

    whole = flat(in_steps(job(1)))
    assert len(whole) == len(make())
    savers = job(2)
    assert flat(in_steps(savers, 2)) == whole[:16]
    assert flat(in_steps(resumed(savers, job(3)))) == whole[16:]


@EACH
def test_whole_batches_are_dealt_in_turn_and_resume_on_other_ranks(dataset, make):
    def job(ranks):
        options = {"world_size": ranks, "balance": "none", "threads": 0}
        samplers = [data.BatchSampler(make(), 3, False) for _ in range(ranks)]
        return [
            tio.Loader(dataset, batch_sampler=sampler, rank=rank, **options)
            for rank, sampler in enumerate(samplers)
        ]

    whole = in_steps(job(1))
    assert len(flat(whole)) == len(make()) and {len(batch) for batch in whole[:-1]} == {3}
    savers = job(2)
    assert in_steps(savers, 2) == whole[:4]
    loaders = resumed(savers, job(3))
    assert [id_batches(loader) for loader in loaders] == [whole[4 + rank :: 3] for rank in range(3)]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_is_not_sharded_again_and_resumes_on_other_ranks(
    dataset, wrapped, drop_last
):
    def sampler(rank, ranks):
        return data.DistributedSampler(dataset, ranks, rank, seed=3, drop_last=drop_last)

    def loader(kind, own, **options):
        if wrapped:
            return kind(dataset, batch_sampler=data.BatchSampler(own, 4, False), **options)
        return kind(dataset, 4, sampler=own, **options)

    ours = [loader(tio.Loader, sampler(rank, 2), rank=rank, world_size=2) for rank in range(2)]
    for epoch in range(2):
        for rank in range(2):
            (own := sampler(rank, 2)).set_epoch(epoch)
            expected = id_batches(loader(data.DataLoader, own))
            assert id_batches(ours[rank]) == expected and len(ours[rank]) == len(expected)
    seen = flat(in_steps(ours, 2))
    loaders = [loader(tio.Loader, sampler(rank, 3), balance="none") for rank in range(3)]
    everything = []
    for rank in range(3):
        (own := sampler(rank, 3)).set_epoch(2)
        everything += own
    assert sorted(seen + flat(in_steps(resumed(ours, loaders)))) == sorted(everything)


class OwnShare:
    """Gives each rank a stretch of the indices, from where the epoch says."""

    def __init__(self, rank, num_replicas):
        self.rank, self.num_replicas = rank, num_replicas

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(10 * self.rank + self.epoch, 10 * self.rank + 10))


def test_any_other_ranks_own_sampler_resumes_on_as_many_ranks(dataset):
    def job(ranks):
        batches = [data.BatchSampler(OwnShare(rank, ranks), 4, False) for rank in range(ranks)]
        return [tio.Loader(dataset, batch_sampler=b, rank=0, world_size=2) for b in batches]

    in_steps(savers := job(2))
    assert in_steps(savers, 1) == [[1, 2, 3, 4], [11, 12, 13, 14]]
    assert in_steps(resumed(savers, job(2))) == [[5, 6, 7, 8], [15, 16, 17, 18], [9], [19]]
    with pytest.raises(ValueError, match="of 2 ranks, not batch_sampler of 3 ranks"):
        resumed(savers, job(3))


@pytest.mark.parametrize(
    ("balance", "expected"),
    [("pad", [[0, 3], [1, 3], [2, 3]]), ("drop", [[0], [1], [2]]), ("none", [[0, 3], [1], [2]])],
)
def test_balance_applies_to_whole_batches(dataset, balance, expected):
    options = {"batch_sampler": [[n] for n in range(4)], "world_size": 3, "balance": balance}
    loaders = [tio.Loader(dataset, rank=rank, **options) for rank in range(3)]
    assert list(map(ids, loaders)) == expected
    assert list(map(len, loaders)) == list(map(len, expected))


def test_random_samplers_follow_seed_epoch_and_generator_and_change_nothing(dataset):
    def orders(seed=0, initial=1):
        sampler = data.RandomSampler(dataset, generator=torch.Generator().manual_seed(initial))
        before = sampler.generator, sampler.generator.get_state(), torch.get_rng_state()
        loader = tio.Loader(dataset, 8, sampler=sampler, seed=seed)
        found = [tuple(ids(loader)), tuple(ids(loader))]
        assert sampler.generator is before[0] and before[1].equal(sampler.generator.get_state())
        assert before[2].equal(torch.get_rng_state())
        return found

    assert orders() == orders()
    assert len({*orders(), *orders(seed=1), *orders(initial=2)}) == 6


@MODES
def test_a_repeated_index_gets_other_numbers_in_any_mode(dataset, mode):
    dataset.transform = lambda sample: int(tio.rng().integers(2**40))

    def numbers(**mode):
        return torch.cat(list(tio.Loader(dataset, 4, sampler=[7] * 10, **mode))).tolist()

    assert len(set(numbers(**mode))) == 10 and numbers(**mode) == numbers(threads=0)


@MODES
def test_anyones_dataset_takes_any_keys_from_an_endless_sampler(mode):
    class Letters:
        def __iter__(self):
            return ("abc"[n % 3] for n in count())

    def make():
        return tio.Loader({"a": 1, "b": 2, "c": 3}, 2, sampler=Letters(), **mode)

    saver = make()
    assert [batch.tolist() for batch in islice(saver, 2)] == [[1, 2], [3, 1]]
    assert next(iter(resumed([saver], [make()])[0])).tolist() == [2, 3]


def test_workers_share_one_order_even_if_the_sampler_draws_from_a_global_generator(dataset):
    class Careless:
        def __iter__(self):
            return iter(torch.randperm(SIZE).tolist())

    assert sorted(ids(tio.Loader(dataset, 4, sampler=Careless(), num_workers=2))) == [*range(SIZE)]
    with pytest.warns(UserWarning, match="Careless draws from a global generator"):
        next(iter(tio.Loader(dataset, 4, sampler=Careless(), rank=0, world_size=2)))


@MODES
def test_lists_of_indices_are_batches_without_a_batch_size(dataset, mode):
    batches = [[0, 1, 2], [40, 4]]
    assert id_batches(tio.Loader(data.Subset(dataset, batches), **mode)) == batches
    assert id_batches(tio.Loader(dataset, sampler=batches, **mode)) == batches


def test_a_long_order_resumes_past_its_first_chunk(dataset):
    order = [n * n % SIZE for n in range(40_000)]
    list(islice(saver := tio.Loader(dataset, 5000, sampler=order), 4))
    loader = pickle.loads(pickle.dumps(tio.Loader(dataset, 7000, sampler=order)))
    assert ids(resumed([saver], [loader])[0]) == order[20_000:]


class Reshuffles:
    """Gives another order each time that it is iterated."""

    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(range(SIZE), SIZE))


@MODES
@pytest.mark.parametrize("make", [lambda: (n for n in cycle(SHUFFLED)), Reshuffles])
def test_loading_a_state_does_not_use_up_the_samplers_order(dataset, make, mode):
    next(iter(saver := tio.Loader(dataset, 4, sampler=make())))
    loader = tio.Loader(dataset, 4, sampler=make(), **mode)
    resumed([saver], [loader, loader])
    assert ids(islice(loader, 2)) == SHUFFLED[4:12]


def test_a_loader_that_has_loaded_a_state_pickles_and_starts_other_epochs_afresh(dataset):
    def make():
        return tio.Loader(dataset, 4, sampler=data.RandomSampler(range(SIZE)))

    first, second = ids(whole := make()), ids(whole)
    next(iter(saver := make()))
    (loader,) = resumed([saver], [make()])
    assert ids(pickle.loads(pickle.dumps(loader))) == first[4:]
    loader.set_epoch(1)
    assert ids(loader) == second


def test_a_state_from_a_distributed_sampler_of_another_length_is_refused(dataset):
    def make(size):
        return tio.Loader(dataset, 4, sampler=data.DistributedSampler(range(size), 2, 0))

    next(iter(saver := make(SIZE)))
    with pytest.raises(ValueError, match=r"41 indices, .* not DistributedSampler\(30 indices"):
        resumed([saver], [make(30)])


def test_a_ranks_own_sampler_need_not_say_its_rank(dataset):
    class Half(list):
        num_replicas = 2

    def job():
        halves = [Half(range(rank, 40, 2)) for rank in range(2)]
        return [tio.Loader(dataset, 2, sampler=halves[r], rank=r, world_size=2) for r in range(2)]

    in_steps(savers := job(), 1)
    assert in_steps(resumed(savers, job()), 1) == [[4, 6], [5, 7]]
    dataset.transform = lambda sample: int(tio.rng().integers(2**40))
    assert len({n for loader in job() for n in next(iter(loader)).tolist()}) == 4


def test_a_numpy_rank_is_saved_as_json(dataset):
    def make():
        return tio.Loader(dataset, 4, sampler=OwnShare(np.int64(1), 2))

    next(iter(saver := make()))
    assert ids(resumed([saver], [make()])[0]) == [14, 15, 16, 17, 18, 19]


@pytest.mark.parametrize("option", ["sampler", "batch_sampler"])
def test_a_sampler_may_fill_the_same_list_again(dataset, option):
    def batches():
        batch = []
        for first in (0, 2, 4):
            batch[:] = first, first + 1
            yield batch

    assert id_batches(tio.Loader(dataset, **{option: batches()})) == [[0, 1], [2, 3], [4, 5]]


def count_and_draw(samples):
    tio.rng().random()
    return len(samples)


@MODES
def test_an_empty_batch_reaches_the_collate_fn(dataset, mode):
    loader = tio.Loader(dataset, batch_sampler=[[1], [], [2, 3]], collate_fn=count_and_draw, **mode)
    assert list(loader) == [1, 0, 2]


def test_a_state_from_another_order_is_refused(dataset):
    next(iter(saver := tio.Loader(dataset, 4, sampler=SHUFFLED)))
    for options, message in [
        ({"sampler": SHUFFLED[::-1]}, "another order than list now gives"),
        ({"sampler": [*SHUFFLED[:-1], SHUFFLED[0]]}, "another order"),
        ({"sampler": SHUFFLED[:3]}, "another order"),
        ({"sampler": SHUFFLED, "seed": 1}, "with seed=0, not 1. "),
        ({"shuffle": True}, "with order=sampler, not None. "),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed([saver], [tio.Loader(dataset, 4, **options)])


@MODES
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: data.Subset(d, range(SIZE)), list])
def test_an_index_out_of_range_names_the_sampler_after_the_good_batches(dataset, wrap, mode):
    sampler = data.SequentialSampler(range(SIZE + 1))
    loop = iter(tio.Loader(wrap(dataset), 20, sampler=sampler, **mode))
    assert ids(islice(loop, 2)) == list(range(40))
    with pytest.raises(IndexError, match=r"SequentialSampler gave the index 41, but .* has 41 "):
        next(loop)


def test_options_that_contradict_a_sampler_are_refused(dataset):
    stream = tio.TFRecordStream(dataset.files, ID)
    for source, options, message in [
        (dataset, {"sampler": [0], "shuffle": True}, "Leave out shuffle"),
        (dataset, {"batch_sampler": [[0]], "shuffle": True}, "Leave out shuffle"),
        (dataset, {"batch_sampler": [[0]], "batch_size": 2}, "Leave out batch_size and sampler"),
        (dataset, {"batch_sampler": [[0]], "sampler": [0]}, "Leave out batch_size and sampler"),
        (stream, {"sampler": [0]}, "needs a map-style dataset"),
        (tio.Mixture([dataset], [1]), {"sampler": [0]}, "needs a map-style dataset"),
    ]:
        with pytest.raises(ValueError, match=message):
            tio.Loader(source, **options)


def test_an_empty_sampler_gives_an_empty_epoch(dataset):
    loader = tio.Loader(dataset, 4, sampler=[])
    assert (list(loader), len(loader), loader.epoch) == ([], 0, 1)
