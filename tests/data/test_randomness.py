import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset

import torchrec_io as tio
from tests.support import ID, numbered

COUNT = 36


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [20, 16])


def draw(sample):
    return {"id": sample["id"], "x": torch.tensor(tio.rng().integers(2**62))}


def draws(batches):
    pairs = (zip(b["id"].ravel().tolist(), b["x"].ravel().tolist(), strict=True) for b in batches)
    return {number: x for batch in pairs for number, x in batch}


class Own(tio.TFRecordDataset):
    def __getitem__(self, index):
        return draw(super().__getitem__(index))


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indices):
        return self.dataset.__getitems__(indices)


def load(paths, kind, batch_size=5, transform=draw, rank=0, world_size=1, seed=0, **options):
    order = {"shuffle": True, "seed": seed, "rank": rank, "world_size": world_size}
    if kind in ("stream", "mixture"):
        streams = [
            tio.TFRecordStream(files, ID, transform=transform, buffer_size=8, **order)
            for files in ([paths] if kind == "stream" else paths)
        ]
        data = streams[0] if kind == "stream" else tio.Mixture(streams, [1, 2])
        return tio.Loader(data, batch_size, **options)
    dataset = tio.TFRecordDataset(paths, ID, transform=transform)
    wrappers = {
        "map": dataset,
        "subset": Subset(dataset, range(COUNT)[::-1]),
        "concat": ConcatDataset([dataset]),
        "subclass": Own(paths, ID),
        "forwarding": Forwarding(dataset),
    }
    return tio.Loader(wrappers[kind], batch_size, **order, **options)


@pytest.mark.parametrize(
    "kind", ["map", "subset", "concat", "subclass", "forwarding", "stream", "mixture"]
)
def test_a_sample_gets_the_same_numbers_however_it_is_loaded(paths, kind):
    loader = load(paths, kind, threads=0)
    first, second = draws(loader), draws(loader)
    other_seed = draws(load(paths, kind, seed=1))
    assert len({*first.values(), *second.values(), *other_seed.values()}) == 3 * COUNT
    for options in ({"threads": 1}, {"threads": 4}, {"num_workers": 2}, {"batch_size": None}):
        assert draws(load(paths, kind, **options)) == first
    on_ranks = [draws(load(paths, kind, 2, rank=rank, world_size=3)) for rank in range(3)]
    assert on_ranks[0] | on_ranks[1] | on_ranks[2] == first
    (loader := load(paths, kind)).set_epoch(1)
    before = draws(islice(loader, 3))
    (resumed := load(paths, kind)).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert before | draws(resumed) == second


@pytest.mark.parametrize("kind", ["stream", "mixture"])
def test_a_stream_gives_the_same_numbers_under_a_dataloader(paths, kind):
    expected, stream = draws(load(paths, kind)), load(paths, kind).dataset
    assert draws(DataLoader(stream, 4, num_workers=2)) == expected
    assert not set(draws(stream).values()) & set(expected.values())
    stream.set_epoch(0)
    assert draws(stream) == expected


def test_each_lap_of_a_mixture_draws_anew(paths):
    streams = [tio.TFRecordStream(paths[0], ID, transform=draw)] * 2
    samples = islice(tio.Mixture(streams, [1, 1], stop="never"), 200)
    assert len({int(sample["x"]) for sample in samples}) == 200


def test_two_views_of_a_sample_differ(paths):
    dataset = tio.TFRecordDataset(paths, ID, transform=draw)
    ((left, right),) = tio.Loader(StackDataset(dataset, dataset), COUNT)
    assert len({*left["x"].tolist(), *right["x"].tolist()}) == 2 * COUNT


def test_without_a_loader_a_dataset_follows_torchs_generator(paths):
    dataset = tio.TFRecordDataset(paths, ID, transform=draw)

    def run(seed):
        torch.manual_seed(seed)
        return [*draws(DataLoader(dataset, 9)).values(), int(dataset[0]["x"])]

    assert run(1) == run(1)
    assert len({*run(1), *run(2)}) == 2 * (COUNT + 1)


def roll(batch):
    return int(tio.rng().integers(2**62))


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_batchs_transform_has_numbers_of_its_own(paths, device):
    collate = tio.Collate(device, transform=roll)
    expected = list(load(paths, "map", collate_fn=collate, threads=0))
    assert len(set(expected)) == 8
    for options in ({"threads": 3}, {"num_workers": 2}):
        assert list(load(paths, "map", collate_fn=collate, **options)) == expected
    expected = list(tio.Loader(tio.TFRecordStream(paths, ID), 5, collate_fn=collate))
    for workers, (inside, outside) in enumerate([(None, 5), (5, None)]):
        stream = tio.TFRecordStream(paths, ID, batch_size=inside)
        assert (
            list(DataLoader(stream, outside, collate_fn=collate, num_workers=workers)) == expected
        )


def draw_from_globals(sample):
    numbers = [float(torch.rand(())), np.random.random(), random.random()]
    return {"x": torch.tensor(numbers, dtype=torch.float64)}


@pytest.mark.parametrize(("kind", "batch_size"), [("map", 5), ("stream", 5), ("stream", None)])
def test_global_generators_resume_exactly_in_workers(paths, kind, batch_size):
    def make():
        return load(paths, kind, batch_size, transform=draw_from_globals, num_workers=2)

    loader = make()
    steps = [(batch["x"].ravel().tolist(), loader.state_dict()) for batch in loader]
    assert len({x for numbers, _ in steps for x in numbers}) == 3 * COUNT
    (resumed := make()).load_state_dict(steps[2][1])
    assert [batch["x"].ravel().tolist() for batch in resumed] == [x for x, _ in steps[3:]]


def test_the_main_processs_generators_are_left_alone(paths):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    for options in ({"threads": 0}, {"threads": 2}, {"num_workers": 1}):
        assert len(draws(load(paths, "map", **options))) == COUNT
    assert len(tio.TFRecordDataset(paths, ID, transform=dict)[:]["id"]) == COUNT
    assert states() == before


def test_outside_a_transform_it_is_an_error(paths):
    assert len(draws(load(paths, "map", threads=0))) == COUNT
    with pytest.raises(RuntimeError, match="only inside a transform"):
        tio.rng()
