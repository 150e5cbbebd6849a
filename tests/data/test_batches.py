"""A batch is its own: it does not depend on its neighbours, or on the threads that made it."""

import os

import pytest
import torch

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ID, example, flip, ids, ints, numbered, plain, write


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [30, 0, 8, 23])


@pytest.mark.parametrize("kind", ["dataset", "stream", "batched stream"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_threads_change_no_batch_and_no_state(engine, size, kind):
    files = [FIXTURES / "specs.tfrecord"] * 4
    collate = tio.Collate(transform=lambda batch: (describe(batch), tio.rng().random()))

    def run(threads):
        options = {"threads": threads, "collate_fn": collate}
        if kind == "dataset":
            loader = tio.Loader(tio.TFRecordDataset(files, SPECS), size, shuffle=True, **options)
        else:
            inside = size if kind == "batched stream" else None
            stream = tio.TFRecordStream(files, SPECS, shuffle=True, batch_size=inside)
            loader = tio.Loader(stream, size, **options)
        return [(batch, loader.state_dict()) for batch in loader]

    assert run(2) == run(0)


def test_without_specs_a_batch_has_only_its_own_seeds(tmp_path):
    path = write(tmp_path / "data", [example(a=ints(1)), example(a=ints(2, 3), b=ints(4))])
    dataset = tio.TFRecordDataset(path)
    assert plain(list(tio.Loader(dataset, 1))) == plain(list(tio.Loader(dataset, 1, threads=0)))


def test_an_empty_batch_of_tensors_does_not_take_its_neighbours_shape(tmp_path):
    features = {"a": tio.VarLen(tio.SerializedTensor(torch.int32, (None,)))}
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        writer.write({"a": []})
        writer.write({"a": [torch.ones(3, dtype=torch.int32)]})
    dataset = tio.TFRecordDataset(tmp_path / "data", features)
    shapes = [batch["a"].values.shape for batch in tio.Loader(dataset, 1)]
    assert shapes == [dataset[[0]]["a"].values.shape, (1, 3)]


def test_large_batches_from_a_quick_transform_are_not_made_far_ahead(paths):
    large, made = torch.empty(20_000_000, dtype=torch.uint8), []
    collate = tio.Collate(transform=lambda batch: made.append(1) or {"large": large})
    loader = tio.Loader(tio.TFRecordDataset(paths, ID), 1, threads=2, collate_fn=collate)
    assert max(len(made) - taken for taken, _ in enumerate(loader, 1)) <= 4


def test_a_large_batch_is_aligned(tmp_path):
    features = {"a": tio.Fixed(torch.float32, (6001,)), "b": tio.VarLen(torch.float32)}
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        for n in range(12):
            writer.write({"a": [n] * 6001, "b": [n] * (6000 + n)})
    dataset = tio.TFRecordDataset(tmp_path / "data", features)
    batches = list(tio.Loader(dataset, 3))
    assert {t.data_ptr() % 64 for b in batches for t in (b["a"], b["b"].values)} == {0}
    assert plain(batches) == [plain(dataset[at : at + 3]) for at in range(0, 12, 3)]


def test_editing_a_batch_in_place_changes_no_other(paths):
    features, found = {**ID, "tokens": tio.VarLen(torch.int64)}, []
    dataset = tio.TFRecordDataset(paths, features)
    for batch in tio.Loader(dataset, 4):
        found.append(plain(batch))
        for tensor in (batch["id"], batch["tokens"].values, batch["tokens"].offsets):
            tensor.fill_(-1)
    assert found == [plain(dataset[at : at + 4]) for at in range(0, 61, 4)]


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
@pytest.mark.parametrize("byte", [-1, 9], ids=["payload", "header"])
def test_the_batches_before_a_bad_one_arrive(tmp_path, kind, byte):
    payloads = [example(id=ints(i)) for i in range(20)]
    data = kind(path := write(tmp_path / "data", payloads), ID)
    stamp, size = path.stat().st_mtime_ns, path.stat().st_size // 20
    flip(path, 13 * size + byte % size)
    os.utime(path, ns=(stamp, stamp))
    found = []
    with pytest.raises(tio.CorruptRecordError, match="record 13"):
        for batch in tio.Loader(data, 4, threads=2):
            found += ids([batch])
    assert found == list(range(12))


def test_large_records_after_small_ones_are_not_made_far_ahead(tmp_path):
    small, large = (write(tmp_path / str(n), [bytes(n)] * 200) for n in (1, 100_000))
    made = []
    collate = tio.Collate(transform=lambda batch: made.append(1))
    loader = tio.Loader(
        tio.TFRecordDataset([small, large], bytes), 2, threads=2, collate_fn=collate
    )
    assert max(len(made) - taken for taken, _ in enumerate(loader, 1)) <= 4


def test_a_small_tensors_array_survives_the_tensor_being_shared(paths):
    kept = []
    for batch in tio.Loader(tio.TFRecordDataset(paths, ID), 4):
        kept.append(batch["id"].numpy())
        batch["id"].share_memory_()
    assert [n for array in kept for n in array.tolist()] == list(range(61))
