import json
import multiprocessing
import os
import signal
import threading
from itertools import islice

import pytest
from torch.utils.data import Subset

import torchrec_io as tio
from tests.support import ID, flip, id_batches, ids, numbered, open_files, python

ALL = list(range(61))
MODES = pytest.mark.parametrize(
    "mode", [{"threads": 0}, {"threads": 3}, {"num_workers": 2}], ids=str
)
KINDS = pytest.mark.parametrize("kind", ["map", "stream"])


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [30, 0, 8, 23])


def make(paths, kind="map", batch_size=16, **options):
    if kind == "map":
        return tio.Loader(tio.TFRecordDataset(paths, ID), batch_size, shuffle=True, **options)
    stream = tio.TFRecordStream(paths, ID, shuffle=True, buffer_size=20)
    return tio.Loader(stream, batch_size, **options)


def train(loader, epochs=2):
    """Yield each batch's ids, and the state after it."""
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            yield ids([batch]), json.dumps(loader.state_dict())


@MODES
def test_the_order_depends_only_on_seed_and_epoch(paths, mode):
    loader, plainest = make(paths, **mode), make(paths, batch_size=1, threads=1)
    first, second = ids(loader), ids(loader)
    assert (first, second) == (ids(plainest), ids(plainest))
    assert sorted(first) == sorted(second) == ALL
    assert ALL != first != second != ids(make(paths, seed=1))


@MODES
def test_subsets_samples_and_collate_functions_work(paths, mode):
    dataset = tio.TFRecordDataset(paths, ID)
    loader = tio.Loader(Subset(dataset, [9, 3, 5, 1, 7]), 2, drop_last=True, **mode)
    assert (len(loader), id_batches(loader)) == (2, [[9, 3], [5, 1]])
    assert ids(tio.Loader(dataset, **mode)) == ALL
    for source in (dataset, tio.TFRecordStream(paths[0], ID)):
        loader = tio.Loader(
            source, 4, collate_fn=lambda rows: [type(r["id"]).__name__ for r in rows], **mode
        )
        assert next(iter(loader)) == ["Tensor"] * 4


@MODES
@KINDS
def test_it_resumes_exactly_from_every_step(paths, mode, kind):
    loader = make(paths, kind, **mode)
    steps = [(None, json.dumps(loader.state_dict())), *train(loader)]
    assert sorted(i for batch, _ in steps[1:] for i in batch) == sorted(ALL * 2)
    for done, (_, state) in enumerate(steps, 1):
        (resumed := make(paths, kind, **mode)).load_state_dict(json.loads(state))
        assert list(train(resumed)) == steps[done:]


def test_it_resumes_in_a_new_process(paths):
    runs = {kind: list(train(make(paths, kind, num_workers=2))) for kind in ("map", "stream")}
    script = """import json, multiprocessing, sys
from tests.data.test_loader import make, train
multiprocessing.set_forkserver_preload(["torch"])  # Or each of some fifty workers imports it.
for kind, state in json.loads(sys.argv[2]):
    (loader := make(sys.argv[1], kind, num_workers=2)).load_state_dict(json.loads(state))
    print([batch for batch, _ in train(loader)])"""
    cases = [(kind, step) for kind in runs for step in range(len(runs[kind]))]
    states = json.dumps([(kind, runs[kind][step][1]) for kind, step in cases])
    lines = python("-c", script, paths[0].parent, states).stdout.splitlines()
    assert list(map(json.loads, lines)) == [[b for b, _ in runs[k][s + 1 :]] for k, s in cases]


def test_two_ranks_of_12_resume_as_three_ranks_of_8(paths):
    def steps(ranks, state=None):
        loaders = [
            make(paths, batch_size=24 // ranks, rank=r, world_size=ranks) for r in range(ranks)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(state))
        for step in zip(*map(train, loaders), strict=True):
            (shared,) = {state for _, state in step}
            yield [i for batch, _ in step for i in batch], shared

    unbroken = list(steps(2))
    for done, (_, state) in enumerate(unbroken, 1):
        assert list(steps(3, state)) == unbroken[done:]


@pytest.mark.parametrize(
    ("balance", "lengths"), [("pad", [6] * 3), ("drop", [5] * 3), ("none", [5, 5, 6])]
)
def test_len_is_the_number_of_steps(paths, balance, lengths):
    loaders = [make(paths, batch_size=4, rank=r, world_size=3, balance=balance) for r in range(3)]
    assert list(map(len, loaders)) == [len(id_batches(loader)) for loader in loaders] == lengths
    assert [loader.epoch for loader in loaders] == [1] * 3


def test_a_state_from_other_data_or_another_order_is_refused(paths):
    state = make(paths).state_dict()
    dataset = tio.TFRecordDataset(paths, ID)
    for loader, message in [
        (make(paths[::-1]), "other data"),
        (tio.Loader(Subset(dataset, ALL[::-1]), 4, shuffle=True), "other data"),
        (make(paths, seed=5), "seed=0, not 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state)
    with pytest.raises(ValueError, match="Upgrade"):
        make(paths).load_state_dict(state | {"version": 99})


def test_a_stream_changes_its_workers_only_between_epochs(paths):
    steps = list(train(make(paths, "stream"), epochs=1))
    (loader := make(paths, "stream", num_workers=2)).load_state_dict(json.loads(steps[-1][1]))
    assert loader.epoch == 1
    with pytest.raises(ValueError, match="workers=1, not 2"):
        loader.load_state_dict(json.loads(steps[0][1]))


@KINDS
def test_a_peek_costs_no_batch_and_the_last_batch_ends_the_epoch(paths, kind):
    loader = make(paths, kind)
    first = ids([next(iter(loader))])
    steps = [(ids([batch]), loader.epoch) for batch in loader]
    assert steps[0][0] == first
    assert [epoch for _, epoch in steps] == [0, 0, 0, 1]


def test_it_follows_set_epoch_on_its_stream(paths):
    loader, other = make(paths, "stream"), make(paths, "stream")
    loader.dataset.set_epoch(7)
    other.set_epoch(7)
    assert ids(loader) == ids(other) != ids(make(paths, "stream"))


@MODES
def test_batches_before_a_bad_one_are_delivered(paths, mode):
    flip(paths[-1], -1)
    seen = []
    with pytest.raises(tio.CorruptRecordError, match="record 22"):
        for batch in tio.Loader(tio.TFRecordDataset(paths, ID), 10, **mode):
            seen += ids([batch])
    assert seen == ALL[:60]


def interrupt():
    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(10)
    finally:
        signal.signal(signal.SIGINT, before)


@MODES
@KINDS
@pytest.mark.parametrize(
    "leave", [None, lambda: 1 / 0, interrupt], ids=["break", "error", "ctrl-c"]
)
def test_leaving_early_leaves_nothing_behind(paths, mode, kind, leave):
    def running():
        # A multiprocessing queue's thread ends by itself, a moment after it is closed.
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(1)
        return set(threading.enumerate()), set(multiprocessing.active_children()), open_files()

    loader = make(paths, kind, batch_size=2, **mode)
    assert len(ids(loader)) == 61
    before, caught = running(), None
    try:
        for _ in loader:
            if leave is None:
                break
            leave()
    except (ZeroDivisionError, KeyboardInterrupt) as error:
        caught = error  # Its traceback stays alive, as it does in a notebook.
    assert (caught is None) == (leave is None)
    assert all(now <= then for now, then in zip(running(), before, strict=True))


@pytest.mark.parametrize(
    "bad", [{"shuffle": True}, {"rank": 0}, {"batch_size": 3}, {"prefetch": 0}], ids=str
)
def test_options_that_a_stream_decides_are_refused(paths, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tio.Loader(tio.TFRecordStream(paths, ID, batch_size=2), **bad)


def test_setting_a_streams_epoch_again_repeats_it(paths):
    loader, orders = make(paths, "stream"), []
    for _ in range(2):
        loader.dataset.set_epoch(0)
        orders.append(ids(loader))
    assert orders[0] == orders[1]


def test_python_exits_cleanly_with_a_loop_still_open(paths):
    script = """import sys, torch, torchrec_io as tio
busy = lambda _: (torch.rand(200, 200) @ torch.rand(200, 200)).sum()
batches = iter(tio.Loader(tio.TFRecordDataset(sys.argv[1], transform=busy), 8, threads=2))
print(len(next(batches)))"""
    assert python("-c", script, paths[0]).stdout == "8\n"


@KINDS
@pytest.mark.parametrize("peek", ["dropped", "held", "three batches", "after the loop"])
def test_a_peek_does_not_move_the_checkpoint(paths, kind, peek):
    loader, seen = make(paths, kind, batch_size=5), []
    held = iter(loader), iter(loader)
    next(held[0])
    for step, batch in enumerate(loader):
        seen += ids([batch])
        if step == 6:
            if peek == "held":
                next(held[-1])
            elif peek != "after the loop":
                assert list(islice(loader, 1 if peek == "dropped" else 3))
            state = loader.state_dict()
            break
    if peek == "after the loop":
        next(iter(loader))
        state = loader.state_dict()
    (resumed := make(paths, kind, batch_size=5)).load_state_dict(state)
    assert sorted(seen + ids(resumed)) == ALL


@KINDS
def test_a_loop_that_starts_again_is_no_peek(paths, kind):
    loader = make(paths, kind, batch_size=5)
    states = [[loader.state_dict() for _ in islice(loader, count)] for count in (6, 3)]
    assert states[1] == states[0][:3]
    assert loader.state_dict() == states[0][2]


@pytest.mark.parametrize("kind", ["map", "stream", "on the stream"])
@pytest.mark.parametrize("stop", [3, 4])
def test_naming_the_saved_epoch_gives_the_rest_of_it(paths, kind, stop):
    steps = list(train(make(paths, kind)))
    (loader := make(paths, kind)).load_state_dict(json.loads(steps[stop - 1][1]))
    rest = []
    for epoch in range(2):
        (loader.dataset if kind == "on the stream" else loader).set_epoch(epoch)
        rest.append(id_batches(loader))
    assert rest == [[b for b, _ in steps[stop:4]], [b for b, _ in steps[4:]]]
    loader.set_epoch(0)
    assert len(ids(loader)) == 61


@pytest.mark.filterwarnings("error")
def test_leaving_early_again_and_again_warns_with_advice_that_works(paths):
    def four_loops(before=lambda loader, n: loader, count=2):
        loader = make(paths, batch_size=4)
        return [i for n in range(4) for i in ids(islice(before(loader, n), count))]

    with pytest.raises(UserWarning, match=r"same batches.*iter\(loader\).*set_epoch"):
        four_loops()
    assert len(set(four_loops(lambda loader, n: loader.set_epoch(n) or loader))) > 8
    assert len(set(four_loops(lambda loader, n: loader.set_epoch(0) or loader))) == 8
    assert len(set(four_loops(count=1))) == 4
    loader = make(paths, batch_size=4)
    assert len([next(iter(loader)) for _ in loader]) == 16
    with pytest.raises(UserWarning, match="same batches"):
        [next(iter(loader)) for _ in range(9)]


def test_a_later_transform_is_honoured(paths):
    stream = tio.TFRecordStream(paths, ID)
    for data, owner in [(stream, stream), (tio.Mixture([stream], [1]), stream)]:
        loader, owner.transform = tio.Loader(data, 4), None
        assert ids(loader) == ALL
        owner.transform = lambda sample: {"id": -sample["id"]}
        assert ids(loader) == [-i for i in ALL]
