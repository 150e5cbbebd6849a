import copy
import json
import multiprocessing
import os
import pickle
import tracemalloc
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchrec_io as tio
from tests.plan.test_sharding import balances, check_balance, sizes
from tests.support import (
    ID,
    example,
    flip,
    id_batches,
    ids,
    ints,
    numbered,
    open_files,
    plain,
    strings,
    write,
)
from torchrec_io import codec
from torchrec_io.codec import memory

ALL = list(range(60))


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [30, 0, 7, 23])


def iterator(stream, worker, workers):
    """Start a worker's pass here, which is far quicker than starting a process."""
    with pytest.MonkeyPatch.context() as patch:
        info = SimpleNamespace(id=worker, num_workers=workers) if workers else None
        patch.setattr("torchrec_io.data.iterable.get_worker_info", lambda: info)
        return iter(stream)


def by_workers(stream, workers):
    return [b for w in range(max(workers, 1)) for b in id_batches(iterator(stream, w, workers))]


options = st.fixed_dictionaries(
    {
        "batch_size": st.none() | st.integers(1, 6),
        "shuffle": st.booleans(),
        "buffer_size": st.integers(1, 30),
        "buffer_bytes": st.sampled_from([1, 700, 2**30]),
        "interleave": st.none() | st.integers(1, 3),
    }
)
compressions = st.sampled_from([None, "GZIP", "ZLIB"])


@settings(max_examples=200)
@given(sizes, compressions, st.integers(1, 5), st.integers(0, 4), balances, options)
def test_each_record_is_delivered_exactly_once(
    tmp_path_factory, sizes, kind, ranks, workers, balance, options
):
    paths = numbered(tmp_path_factory.mktemp("shards"), sizes, kind)
    streams = [
        tio.TFRecordStream(paths, ID, rank=r, world_size=ranks, balance=balance, **options)
        for r in range(ranks)
    ]
    per_rank = [by_workers(stream, workers) for stream in streams]
    check_balance(per_rank, sum(sizes), options["batch_size"] or 1, balance)
    if ranks > 1:
        assert list(map(len, streams)) == list(map(len, per_rank))


@settings(max_examples=60)
@given(sizes, compressions, st.integers(1, 2), st.integers(1, 3), options)
def test_a_pass_resumes_exactly_from_any_step(
    tmp_path_factory, sizes, kind, ranks, workers, options
):
    paths = numbered(tmp_path_factory.mktemp("shards"), sizes, kind)

    def start():
        return iterator(
            tio.TFRecordStream(paths, ID, rank=0, world_size=ranks, **options), 0, workers
        )

    unbroken = start()
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        batches += id_batches([batch])
        states.append(unbroken.state_dict())
    for step, state in enumerate(states):
        (resumed := start()).load_state_dict(json.loads(json.dumps(state)))
        assert id_batches(resumed) == batches[step:]


def test_unshuffled_it_starts_at_once_in_the_files_order(paths, cache):
    stream = tio.TFRecordStream(paths, ID)
    assert ids(stream) == ALL
    with pytest.raises(TypeError, match="build_index"):
        len(stream)
    assert not list(cache.iterdir())
    assert ids(tio.TFRecordStream(paths[::3], ID, interleave=2))[:4] == [0, 37, 1, 38]


@pytest.mark.parametrize(("drop_last", "expected"), [(False, [8] * 7 + [4]), (True, [8] * 7)])
def test_with_an_index_the_length_is_exact_for_any_workers(paths, drop_last, expected):
    tio.build_index(paths)
    stream = tio.TFRecordStream(paths, ID, batch_size=8, drop_last=drop_last)
    assert len(stream) == len(expected)
    for workers in (0, 3):
        assert list(map(len, id_batches(DataLoader(stream, None, num_workers=workers)))) == expected


def test_samples_are_collated_without_being_made(paths, monkeypatch):
    monkeypatch.delattr("torchrec_io.data.batch.rows.Block.sample")
    stream = tio.TFRecordStream(
        paths, ID | {"tokens": tio.VarLen("int64")}, shuffle=True, buffer_size=7
    )
    batches = plain(list(DataLoader(stream, 16, num_workers=2)))
    pairs = sorted(pair for b in batches for pair in zip(b["id"], b["tokens"], strict=True))
    assert pairs == [(i, [i] * (i % 4)) for i in ALL]


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_transform_maps_each_sample(paths, batch_size):
    stream = tio.TFRecordStream(
        paths, ID, batch_size=batch_size, transform=lambda s: {"id": -s["id"]}
    )
    assert ids(stream) == [-i for i in ALL]


@pytest.mark.parametrize(
    "clone", [lambda s: s, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_set_epoch_reaches_persistent_workers(paths, clone, context):
    stream = clone(tio.TFRecordStream(paths, ID, shuffle=True, batch_size=4))
    loader = DataLoader(
        stream, None, num_workers=2, persistent_workers=True, multiprocessing_context=context
    )
    orders = []
    for epoch in (0, 1, 0):
        stream.set_epoch(epoch)
        orders.append(ids(loader))
    assert orders[0] == orders[2] != orders[1]
    assert orders[0] == ids(DataLoader(stream, None, num_workers=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_without_set_epoch_the_order_changes_but_not_the_owner(paths, workers):
    loader = DataLoader(
        tio.TFRecordStream(paths, ID, shuffle=True, rank=1, world_size=2), 4, num_workers=workers
    )
    orders = [ids(loader) for _ in range(3)]
    assert len(set(map(tuple, orders))) == 3
    assert len(set(map(frozenset, orders))) == 1


def test_the_rank_comes_from_torchrun_unless_turned_off(paths, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(tio.TFRecordStream(paths, ID)) == ALL[40:]
    assert ids(tio.TFRecordStream(paths, ID, world_size=1)) == ALL


@pytest.mark.parametrize(
    "bad",
    [
        {"batch_size": 0},
        {"balance": "even"},
        {"on_error": "ignore"},
        {"drop_last": True},
        {"rank": 1},
        {"world_size": 2},
        {"rank": 2, "world_size": 2},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(paths, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tio.TFRecordStream(paths, **bad)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_stateful_dataloader_resumes_through_two_epochs(paths, workers, inside, sets_epoch):
    def run(state=None, first_epoch=0):
        stream = tio.TFRecordStream(
            paths, ID, shuffle=True, buffer_size=20, batch_size=16 if inside else None
        )
        loader = StatefulDataLoader(stream, None if inside else 16, num_workers=workers)
        loader.load_state_dict(pickle.loads(state) if state else {})
        for epoch in range(first_epoch, 2):
            if sets_epoch:
                stream.set_epoch(epoch)
            for batch in loader:
                yield ids([batch]), pickle.dumps(loader.state_dict()), epoch

    steps = list(run())
    for done, (_, state, epoch) in enumerate(steps, 1):
        assert [step[0] for step in run(state, epoch)] == [step[0] for step in steps[done:]]


def test_a_state_from_another_stream_is_refused(paths):
    state = iter(tio.TFRecordStream(paths, shuffle=True)).state_dict()
    for other, message in [({"files": paths[:1]}, "other data"), ({"seed": 1}, "seed=0, not 1")]:
        with pytest.raises(ValueError, match=message):
            iter(tio.TFRecordStream(**{"files": paths, "shuffle": True, **other})).load_state_dict(
                state
            )


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_does_not_read_what_was_consumed(tmp_path, monkeypatch, shuffle):
    path = write(tmp_path / "data", [bytes([n]) * 100_000 for n in range(200)])
    stream = tio.TFRecordStream(path, bytes, batch_size=5, shuffle=shuffle, buffer_size=100)
    unbroken, resumed, sizes = iter(stream), iter(stream), []
    assert len(list(islice(unbroken, 36))) == 36
    resumed.load_state_dict(unbroken.state_dict())
    expected, read = list(unbroken), codec.active().read
    monkeypatch.setattr(codec.active(), "read", lambda *a: sizes.append(len(a[-1])) or read(*a))
    assert list(resumed) == expected
    assert 20 * 100_000 < sum(sizes) < 21 * 100_000


def test_shards_of_one_class_each_are_mixed_with_few_open_files(tmp_path, few_files):
    for label in range(1000):
        write(tmp_path / f"{label:04d}", [example(id=ints(label))] * 400)
    stream, before = tio.TFRecordStream(tmp_path, ID, shuffle=True, batch_size=256), open_files()
    classes = [len(set(batch["id"].tolist())) for batch in stream if open_files() <= before]
    assert len(classes) == 1563
    assert sum(classes) / len(classes) > 30


@pytest.mark.parametrize("kind", [None, "GZIP"])
def test_memory_is_bounded_by_buffer_bytes_with_no_copy_on_disk(tmp_path, cache, monkeypatch, kind):
    monkeypatch.setattr(
        memory._ordinary, "_idle", {}
    )  # Blocks from earlier tests would not be counted.
    path = write(tmp_path / "data", [example(x=strings(bytes(50_000)))] * 2000, kind)
    tracemalloc.start()
    try:
        stream = tio.TFRecordStream(path, bytes, shuffle=True, buffer_bytes=6_000_000, batch_size=4)
        assert sum(1 for _ in stream) == 500
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()
    assert not list(cache.iterdir())


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("position", [0, 9, 20, -1], ids=["length", "its crc", "payload", "last"])
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("balance", ["pad", "drop", "none"])
def test_skipping_keeps_ranks_in_step(paths, position, workers, balance):
    flip(paths[2], position)
    options = {
        "on_error": "skip",
        "world_size": 2,
        "batch_size": 5,
        "shuffle": True,
        "balance": balance,
    }
    per_rank = [
        by_workers(tio.TFRecordStream(paths, ID, rank=r, **options), workers) for r in (0, 1)
    ]
    seen = [i for batches in per_rank for batch in batches for i in batch]
    assert set(seen) == set(ALL) - {36 if position < 0 else 30}
    assert len(seen) == (59 if balance == "none" else 60)
    assert balance == "none" or list(map(len, per_rank)) == [6, 6]
    with pytest.raises(tio.CorruptRecordError):  # That index must not pass for a sound one.
        tio.TFRecordDataset(paths, ID)[:]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_rank_with_nothing_sound_borrows_a_record(tmp_path):
    flip(*(paths := numbered(tmp_path, [2])), -1)
    assert ids(tio.TFRecordStream(paths, ID, on_error="skip", rank=1, world_size=2)) == [0]
    flip(*paths, 20)
    with pytest.raises(tio.CorruptRecordError, match="Every record"):
        ids(tio.TFRecordStream(paths, ID, on_error="skip", rank=1, world_size=2))


def test_a_record_that_does_not_fit_its_spec_is_never_skipped(paths):
    with pytest.raises(tio.FeatureError):
        list(tio.TFRecordStream(paths, {"id": tio.Fixed("float32")}, on_error="skip"))


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("start", [5, 45])
def test_damage_that_came_after_the_index_doubles_no_record(tmp_path, start):
    payloads = [bytes([n]) * 84 for n in range(100)]
    tio.build_index(path := write(tmp_path / "data", payloads))
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(100 * (10 + start))
        file.write(bytes(100 * 40 if start == 5 else 100))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    options = {"on_error": "skip", "world_size": 2, "balance": "none"}
    found = [p for rank in (0, 1) for p in tio.TFRecordStream(path, bytes, rank=rank, **options)]
    assert found == payloads[: 10 + start] + payloads[55 if start == 5 else 56 :]


def test_an_index_that_miscounts_is_an_error_on_ranks(tmp_path):
    path = write(tmp_path / "data", [bytes(4)] * 100)
    lines = ["0 40\n", *(f"{20 * n} 20\n" for n in range(2, 100))]
    (tmp_path / "text").write_text("".join(lines))
    with pytest.raises(tio.CorruptRecordError, match="its index says 99"):
        list(tio.TFRecordStream(path, bytes, index=[tmp_path / "text"], rank=0, world_size=2))


def test_workers_agree_on_the_epoch_if_it_changes_as_they_start(paths):
    stream, go = tio.TFRecordStream(paths, ID, shuffle=True), multiprocessing.Event()

    def start(worker):
        assert worker == 0 or go.wait(30)

    stream.set_epoch(1)
    expected = ids(DataLoader(stream, 4, num_workers=2))
    batches = iter(DataLoader(stream, 4, num_workers=2, worker_init_fn=start))
    first = next(batches)
    stream.set_epoch(2)
    go.set()
    assert ids([first, *batches]) == expected != ids(DataLoader(stream, 4, num_workers=2))


def test_a_subclass_with_its_own_iter_is_not_bypassed(paths):
    class Filtered(tio.TFRecordStream):
        def __iter__(self):
            return islice(super().__iter__(), 3)

    for use in (tio.Loader, lambda stream: tio.Mixture([stream], [1])):
        with pytest.raises(TypeError, match="bypass"):
            use(Filtered(paths))


@pytest.mark.parametrize("options", [{"shuffle": True, "buffer_size": 16}, {"interleave": 3}])
@pytest.mark.parametrize("batch_size", [None, 5])
def test_large_records_come_whole_and_in_the_order_of_small_ones(tmp_path, options, batch_size):
    def loader(repeats):
        shards = [[bytes([n]) * (repeats + n) for n in range(at, at + 15)] for at in (0, 20, 40)]
        paths = [write(tmp_path / f"{repeats}-{i}", shard) for i, shard in enumerate(shards)]
        return tio.Loader(tio.TFRecordStream(paths, bytes, **options), batch_size)

    def payloads(items):
        return [p for item in items for p in (item if batch_size else [item])]

    expected = [payload[:1] * (20_000 + payload[0]) for payload in payloads(loader(1))]
    large = loader(20_000)
    first, state = next(iter(large)), large.state_dict()
    assert len(expected) == 45 and payloads(large) == expected
    large.load_state_dict(state)
    assert payloads([first, *large]) == expected


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("shuffle", [False, True])
def test_records_that_drop_last_would_drop_make_up_for_damaged_ones(tmp_path, shuffle):
    (path,) = numbered(tmp_path, [46])
    options = {"batch_size": 8, "drop_last": True, "on_error": "skip", "balance": "none"}

    def start():
        return iter(tio.TFRecordStream(path, ID, rank=0, world_size=2, shuffle=shuffle, **options))

    sound = ids(start())
    dataset = tio.TFRecordDataset(path, bytes)
    flip(path, sum(len(dataset[i]) + 16 for i in range(sound[3])) + 14)
    batches, unbroken = id_batches(start()), start()
    assert list(map(len, batches)) == [8, 8]
    assert len({*sound, *batches[0], *batches[1]}) == 17
    next(unbroken)
    (resumed := start()).load_state_dict(unbroken.state_dict())
    assert id_batches(resumed) == batches[1:]


@pytest.mark.parametrize("keep", [lambda row: row["x"], lambda row: row], ids=["tensor", "row"])
def test_a_sample_that_is_kept_does_not_keep_its_block(tmp_path, monkeypatch, keep):
    path = write(tmp_path / "data", [example(x=strings(bytes(10_000)))] * 4000)
    monkeypatch.setattr(memory, "SMALL", 2**30)  # Nothing is recycled, and so nothing is idle.
    stream = tio.TFRecordStream(path, {"x": tio.Raw("uint8")})
    tracemalloc.start()
    try:
        kept = [keep(row) for n, row in enumerate(stream) if n % 200 == 7]
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()
    assert len(kept) == 20


def test_a_thousand_streams_need_few_open_files_and_keep_their_own_epochs(paths, few_files):
    streams = [tio.TFRecordStream(paths[2], ID, shuffle=True) for _ in range(1000)]
    for number, stream in enumerate(streams[:3]):
        stream.set_epoch(number % 2)
    assert ids(streams[0]) == ids(streams[2]) != ids(streams[1])
    assert len(pickle.dumps(streams[0])) < 20_000


@pytest.mark.parametrize("name", ["buffer_size", "buffer_bytes"])
def test_a_buffer_must_have_a_size(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} must be a positive integer, not None"):
        tio.TFRecordStream(numbered(tmp_path, [1]), ID, **{name: None})
