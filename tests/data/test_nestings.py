"""Random nestings of every kind of data, on 1 to 5 ranks, against plain Python.

Set TORCHREC_IO_SOAK_SECONDS to go on with more seeds for that long.
"""

import json
import os
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count, islice

import pytest
from torch.utils.data import Subset

import torchrec_io as tio
from tests.support import ID, example, id_batches, ints, write

pytestmark = pytest.mark.filterwarnings("ignore:Member")
SETS, ENDLESS_SAMPLES = 24, 150
FILTERS = [lambda n: n % 3 == 0, lambda n: n % 1000 < 4, lambda n: n % 1000 == 7, lambda n: False]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Sets of shards, some empty. Each has its own ids, and a record has up to two steps."""
    folder, rng, found = tmp_path_factory.mktemp("sets"), random.Random(0), []
    for number in range(SETS):
        sizes = rng.choices([0, 0, 1, 2, 5, 11, 23], k=rng.randint(1, 4)) if number else [0]
        ids, paths = count(1000 * number), []
        for shard, size in enumerate(sizes):
            records = [example(id=ints(n), ids=ints(*steps_of(n))) for n in islice(ids, size)]
            compression = "GZIP" if number % 8 == 7 else None
            paths.append(write(folder / f"{number}-{shard}", records, compression))
        tio.build_index(paths, steps=True)
        found.append((paths, [1000 * number + n for n in range(sum(sizes))]))
    return found


def steps_of(record):
    return [record + 500 + 100 * step for step in range(record % 3)]


@dataclass
class Data:
    """How to make some data on a rank, and the ids that one pass over it gives on all ranks."""

    make: object
    ids: list
    has_stream: bool = False
    has_filter: bool = False
    stops: set = field(default_factory=set)
    members: list = field(default_factory=list)


class Scene:
    """One random choice of data and settings."""

    def __init__(self, seed, sets):
        rng = self.rng = random.Random(seed)
        self.sets = rng.sample(sets, len(sets))
        self.ranks, self.size = rng.randint(1, 5), rng.randint(1, 4)
        self.balance, self.drop_last = rng.choice(["pad", "drop", "none"]), rng.random() < 0.25
        self.streams_batch = rng.random() < 0.3
        self.mode = {"num_workers": 2} if rng.random() < 0.04 else {"threads": rng.choice([0, 2])}
        self.data = self.choose(depth=2, is_endless=False)

    def choose(self, depth, is_endless):
        kinds = [self.dataset, self.subset, self.steps, self.stream, self.stream]
        if depth and self.rng.random() < 0.35 * depth:
            return self.mixture(depth, is_endless)
        return self.rng.choice(kinds)(*self.sets.pop(), is_endless)

    def dataset(self, paths, ids, is_endless):
        dataset = tio.TFRecordDataset(paths, ID)
        return Data(lambda rank: dataset, ids)

    def subset(self, paths, ids, is_endless):
        chosen = self.rng.sample(range(len(ids)), self.rng.randint(0, len(ids)))
        subset = Subset(tio.TFRecordDataset(paths, ID), chosen)
        return Data(lambda rank: subset, [ids[i] for i in chosen])

    def steps(self, paths, ids, is_endless):
        episodes = tio.TFRecordDataset(paths, {"ids": tio.VarLen("int64")})
        steps = tio.Steps(episodes, group=None, transform=lambda sample: {"id": sample["ids"]})
        return Data(lambda rank: steps, [step for record in ids for step in steps_of(record)])

    def stream(self, paths, ids, is_endless):
        rng = self.rng
        options = {"shuffle": rng.random() < 0.6, "buffer_size": rng.choice([1, 4, 50])}
        options |= {"seed": rng.randrange(9), "interleave": rng.choice([None, 1, 2])}
        if self.streams_batch:
            options |= {"batch_size": self.size, "drop_last": self.drop_last}
        if (is_endless or self.ranks == 1 or self.balance == "none") and rng.random() < 0.4:
            keep = rng.choice(FILTERS)
            options["filter"], ids = lambda sample: keep(int(sample["id"])), [*filter(keep, ids)]

        def make(rank):
            return tio.TFRecordStream(paths, ID, **self.sharding(rank), **options)

        return Data(make, ids, has_stream=True, has_filter="filter" in options)

    def mixture(self, depth, is_endless):
        rng = self.rng
        stop = rng.choice(["longest", "longest", "shortest", *["never"] * 2 * (depth == 2)])
        size = rng.randint(1, 3)
        members = [self.choose(depth - 1, is_endless or stop == "never") for _ in range(size)]
        weights, seed = rng.choices([1, 2, 3], k=size), rng.randrange(9)
        return Data(
            lambda rank: tio.Mixture(
                [m.make(rank) for m in members], weights, seed=seed, stop=stop
            ),
            [n for member in members for n in member.ids],
            any(member.has_stream for member in members),
            any(member.has_filter for member in members),
            {stop}.union(*(member.stops for member in members)),
            members,
        )

    def sharding(self, rank):
        return {"rank": rank, "world_size": self.ranks, "balance": self.balance}

    def loader(self, rank):
        options = {"batch_size": self.size, "drop_last": self.drop_last}
        if not self.data.has_stream:
            options |= self.sharding(rank) | {"shuffle": True}
        elif self.streams_batch:
            options = {}
        return tio.Loader(self.data.make(rank), **options, **self.mode)


def check_one_pass(scene, wholes):
    data, seen = scene.data, Counter(n for whole in wholes for batch in whole for n in batch)
    assert set(seen) <= set(data.ids)
    if scene.ranks == 1 or scene.balance != "pad":
        assert set(seen.values()) <= {1}
    may_lose = scene.drop_last or (scene.ranks > 1 and scene.balance == "drop")
    if not may_lose and "shortest" not in data.stops:
        assert set(seen) == set(data.ids)
        assert seen.total() - len(seen) <= (scene.ranks - 1) * 9  # Padding, for each dataset.
    if scene.balance != "none":
        assert len(set(map(len, wholes))) == 1


def check_endless(scene, wholes):
    assert {len(whole) for whole in wholes} == {ENDLESS_SAMPLES}
    for whole in wholes:
        seen = {n for batch in whole for n in batch}
        assert seen <= set(scene.data.ids)
        for member in scene.data.members:
            assert seen & set(member.ids) or not surely_gives(scene, member)


def surely_gives(scene, data):
    """Whether some data has samples, and no setting may leave them all out."""
    may_lose = scene.balance == "drop" or (scene.drop_last and scene.streams_batch)
    return bool(data.ids) and not may_lose and "shortest" not in data.stops


def check_resuming(scene, wholes):
    """Save all ranks after one step, and take each key of the state from any that took it."""
    rng = scene.rng
    if not (most := min(max(map(len, wholes)), 20)):
        return
    step, states = rng.choice([most, rng.randint(1, most)]), {}
    for rank, whole in enumerate(wholes):
        if len(whole) >= step:
            loader = scene.loader(rank)
            assert id_batches(islice(loader, step)) == whole[:step]
            states[rank] = json.loads(json.dumps(loader.state_dict()))
    saver = rng.choice(list(states))
    state = {key: rng.choice([*states.values()])[key] for key in states[saver]}
    state["position"] = states[saver]["position"]
    for rank, whole in enumerate(wholes):
        loader = scene.loader(rank)
        if scene.data.has_filter and not scene.data.members and rank != saver:
            with pytest.raises(ValueError, match="own state"):
                loader.load_state_dict(state)
            continue
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert id_batches(islice(loader, 30)) == whole[step : step + 30]


def check(scene):
    if "never" not in scene.data.stops:
        wholes = [id_batches(scene.loader(rank)) for rank in range(scene.ranks)]
        check_one_pass(scene, wholes)
    else:
        try:
            loaders = map(scene.loader, range(scene.ranks))
            wholes = [id_batches(islice(loader, ENDLESS_SAMPLES)) for loader in loaders]
        except ValueError as error:
            assert "No other member" in str(error)
            assert not any(surely_gives(scene, member) for member in scene.data.members)
            return
        check_endless(scene, wholes)
    check_resuming(scene, wholes)


@pytest.mark.parametrize("first", [0, 1])
def test_records_come_once_and_ranks_stay_in_step_and_resume(sets, first):
    end = time.monotonic() + float(os.environ.get("TORCHREC_IO_SOAK_SECONDS", 0))
    for seed in count(first, 2):
        if seed >= 120 and time.monotonic() > end:
            break
        try:
            check(Scene(seed, sets))
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            raise
    print(f"Checked {seed // 2} scenes.")
