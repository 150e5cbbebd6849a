"""One rank's state resumes the others. Their own unbroken runs say what is right."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

import torchrec_io as tio
from tests.golden.test_golden import resumables
from tests.support import ID, flip, id_batches, numbered
from torchrec_io.records.scanner import Scanner

RANKS = 3


def stream(files, rank, **options):
    options = {"shuffle": True, "buffer_size": 5} | options
    return tio.TFRecordStream(files, ID, rank=rank, world_size=RANKS, **options)


def mixture(files, rank, stop, **options):
    members = [stream(files, rank, **options), stream(files[-1], rank, seed=1, **options)]
    return tio.Mixture(members, [1, 2], stop=stop)


KINDS = {
    "shuffled": lambda f, r: tio.Loader(stream(f, r), 4),
    "in order": lambda f, r: tio.Loader(stream(f, r, shuffle=False, batch_size=3)),
    "dropping": lambda f, r: tio.Loader(stream(f, r, balance="drop"), 4, drop_last=True),
    "uneven": lambda f, r: tio.Loader(stream(f, r, balance="none"), 4),
    "mixture": lambda f, r: tio.Loader(mixture(f, r, "longest"), 4),
    "mixture of batches": lambda f, r: tio.Loader(mixture(f, r, "never", batch_size=2)),
    "uneven mixture": lambda f, r: tio.Loader(mixture(f, r, "never", balance="none"), 4),
    "filtered": lambda f, r: tio.Loader(mixture(f, r, "never", filter=lambda s: s["id"] % 3), 4),
    "beside a dataset": lambda f, r: tio.Loader(
        tio.Mixture([stream(f, r), tio.TFRecordDataset(f[-1], ID)], [1, 2], stop="never"), 4
    ),
    "nested": lambda f, r: tio.Loader(
        tio.Mixture([mixture(f, r, "shortest"), stream(f, r)], [2, 1], stop="never"), 5
    ),
}
ENDLESS = ["mixture of batches", "uneven mixture", "filtered", "beside a dataset", "nested"]


def check(make, steps, savers=(0, RANKS - 1)):
    wholes = [id_batches(islice(make(rank), 12)) for rank in range(RANKS)]
    for saver in savers:
        for step in steps:
            source = make(saver)
            assert len(list(islice(source, step))) == step
            state = json.loads(json.dumps(source.state_dict()))
            for rank in set(range(RANKS)) - {saver}:
                (resumed := make(rank)).load_state_dict(state)
                assert id_batches(islice(resumed, 12 - step)) == wholes[rank][step:] != []


@pytest.mark.parametrize("compression", [None, "GZIP"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_goes_on_with_its_own_batches(tmp_path, kind, compression):
    files = numbered(tmp_path, [50, 1, 0, 11], compression)
    steps = [1, 4, 6, 9] if kind in ENDLESS else [1, 4]
    check(lambda rank: KINDS[kind](files, rank), steps)


def test_each_worker_of_each_rank_goes_on(tmp_path):
    files = numbered(tmp_path, [50, 12])
    check(lambda rank: tio.Loader(stream(files, rank), 4, num_workers=2), [3], savers=[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_takes_another_ranks_state(tmp_path, workers):
    files = numbered(tmp_path, [50, 12])
    check(lambda rank: StatefulDataLoader(stream(files, rank), 4, num_workers=workers), [3], [0])


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damage_on_one_rank_does_not_move_the_others(tmp_path):
    files = numbered(tmp_path, [50, 12])
    flip(files[0], 15)
    check(lambda rank: tio.Loader(stream(files, rank, on_error="skip"), 4), [1, 3, 5])


def test_a_state_that_was_taken_over_is_passed_on(tmp_path):
    files = numbered(tmp_path, [50, 12])
    first, second, third = (KINDS["shuffled"](files, rank) for rank in range(RANKS))
    whole = id_batches(KINDS["shuffled"](files, 2))
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    assert id_batches(third) == whole[3:]


def test_records_that_are_passed_over_are_not_read(tmp_path, monkeypatch):
    files = numbered(tmp_path, [300])
    saver, resumed = (tio.Loader(stream(files, rank), 4, threads=0) for rank in (0, 1))
    list(islice(saver, 22))
    read, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda *a: read.append(found := take(*a)) or found)
    resumed.load_state_dict(saver.state_dict())
    assert len(list(resumed)) == 3
    assert 0 < sum(len(records) for records in read if records) <= 12


@pytest.mark.parametrize("options", [{"filter": bool}, {"on_error": "skip"}])
def test_ranks_that_leave_out_samples_of_their_own_need_their_own_states(tmp_path, options):
    files = numbered(tmp_path, [50])
    saver, same, other = (
        tio.Loader(stream(files, rank, balance="none", **options), 4) for rank in (0, 0, 1)
    )
    next(iter(saver))
    same.load_state_dict(saver.state_dict())
    with pytest.raises(ValueError, match="each rank's own state, or read the stream through Mix"):
        other.load_state_dict(saver.state_dict())


def test_another_number_of_ranks_is_still_refused(tmp_path):
    files = numbered(tmp_path, [50])
    next(iter(saver := KINDS["shuffled"](files, 0)))
    other = tio.TFRecordStream(files, ID, shuffle=True, buffer_size=5, rank=1, world_size=2)
    with pytest.raises(ValueError, match="world_size=3, not 2"):
        tio.Loader(other, 4).load_state_dict(saver.state_dict())


def test_a_state_of_version_0_1_resumes_another_rank():
    folder = Path(__file__).parents[1] / "golden/v1"
    lines = map(json.loads, (folder / "states.jsonl").read_text().splitlines())
    (state,) = [state for name, state, _ in lines if name == "ranks"]
    options = {"shuffle": True, "seed": 3, "buffer_size": 16, "rank": 0, "world_size": 2}
    loader = tio.Loader(tio.TFRecordStream(folder / "data", ID, **options), 3)
    whole = id_batches(loader)
    loader.load_state_dict(state)
    assert id_batches(loader) == whole[2:]


@pytest.mark.parametrize("kind", ["shuffled", "filtered", "nested"])
def test_the_layout_and_the_position_may_come_from_different_ranks(tmp_path, kind):
    files = numbered(tmp_path, [50, 1, 0, 11])
    wholes, states = [], []
    for rank in range(RANKS):
        loop = iter(loader := KINDS[kind](files, rank))
        list(islice(loop, 2))
        states.append(loader.state_dict())
        wholes.append(id_batches(islice(loop, 3)))
    for rank in range(RANKS):
        (loader := KINDS[kind](files, rank)).load_state_dict(
            states[0] | {"position": states[1]["position"]}
        )
        assert id_batches(islice(loader, 3)) == wholes[rank]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["map", "ranks", "mixture"])
def test_a_distributed_checkpoint_of_a_version_1_state_loads(tmp_path, name):
    folder = Path(__file__).parents[1] / "golden/v1"
    lines = map(json.loads, (folder / "states.jsonl").read_text().splitlines())
    ((state, rest),) = [(state, rest) for own, state, rest in lines if own == name]
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    dcp.load({"loader": (loader := resumables(folder / "data")[name])}, checkpoint_id=tmp_path)
    assert id_batches(loader) == rest


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
def test_a_state_stays_in_its_epoch_while_another_rank_has_a_step_left(tmp_path, kind):
    files = numbered(tmp_path, [9])

    def make(rank):
        sharding = {"rank": rank, "world_size": 2, "balance": "none"}
        if kind is tio.TFRecordStream:
            return tio.Loader(kind(files, ID, **sharding), 2)
        return tio.Loader(kind(files, ID), 2, **sharding)

    loop = iter(saver := make(0))
    list(islice(loop, 2))
    within = saver.state_dict()
    assert not list(loop)
    for state, epoch, rests in [(within, 0, [0, 1]), (saver.state_dict(), 1, [2, 3])]:
        for rank, rest in enumerate(rests):
            (loader := make(rank)).load_state_dict(state)
            assert (loader.epoch, len(list(loader))) == (epoch, rest)


def test_an_uneven_mixture_resumes_when_the_workers_end_at_other_steps(tmp_path):
    files = numbered(tmp_path, [60])

    def make(rank):
        kept = stream(files, rank, shuffle=False, balance="none", filter=lambda s: s["id"] > 7)
        return tio.Loader(tio.Mixture([kept], [1]), 2, num_workers=2)

    check(make, [5], savers=[0])
