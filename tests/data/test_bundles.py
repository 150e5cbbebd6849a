import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ID, example, flip, id_batches, ids, ints, numbered, plain, write
from torchrec_io.data.batch.maker import _ignores_neighbours
from torchrec_io.data.loading import bundles
from torchrec_io.records.records import Records


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [30, 0, 8, 23])


@pytest.fixture
def parsed(monkeypatch):
    """How many records each call has parsed."""
    counts, parse = [], Records.parse
    monkeypatch.setattr(Records, "parse", lambda r, *a: counts.append(len(r)) or parse(r, *a))
    return counts


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(61))])
def test_neighbouring_batches_are_parsed_in_one_call(paths, bundles_of, parsed, wrap):
    bundles_of(3)
    loader = tio.Loader(wrap(tio.TFRecordDataset(paths, ID)), 8, threads=1)
    assert id_batches(loader) == [list(range(at, min(at + 8, 61))) for at in range(0, 61, 8)]
    assert parsed == [24, 24, 8, 5]


@pytest.mark.parametrize("kind", ["dataset", "stream", "batched stream"])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_bundle_changes_no_batch_and_no_state(bundles_of, parsed, engine, size, kind):
    files = [FIXTURES / "specs.tfrecord"] * 4
    specs = {name: spec for name, spec in SPECS.items() if _ignores_neighbours(spec)}
    assert len(specs) > 10
    collate = tio.Collate(transform=lambda batch: (describe(batch), tio.rng().random()))

    def run(threads):
        options = {"threads": threads, "collate_fn": collate}
        if kind == "dataset":
            loader = tio.Loader(tio.TFRecordDataset(files, specs), size, shuffle=True, **options)
        else:
            inside = size if kind == "batched stream" else None
            stream = tio.TFRecordStream(files, specs, shuffle=True, batch_size=inside)
            loader = tio.Loader(stream, size, **options)
        return [(batch, loader.state_dict()) for batch in loader]

    bundles_of(4)
    bundled, calls = run(2), len(parsed)
    assert calls < len(bundled)
    assert bundled == run(0)


def test_without_specs_a_batch_has_only_its_own_seeds(tmp_path, bundles_of):
    bundles_of(2)
    path = write(tmp_path / "data", [example(a=ints(1)), example(a=ints(2, 3), b=ints(4))])
    dataset = tio.TFRecordDataset(path)
    assert plain(list(tio.Loader(dataset, 1))) == plain(list(tio.Loader(dataset, 1, threads=0)))


def test_an_empty_batch_of_tensors_does_not_take_its_neighbours_shape(tmp_path, bundles_of):
    bundles_of(2)
    features = {"a": tio.VarLen(tio.SerializedTensor(torch.int32, (None,)))}
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        writer.write({"a": []})
        writer.write({"a": [torch.ones(3, dtype=torch.int32)]})
    dataset = tio.TFRecordDataset(tmp_path / "data", features)
    shapes = [batch["a"].values.shape for batch in tio.Loader(dataset, 1)]
    assert shapes == [dataset[[0]]["a"].values.shape, (1, 3)]


def test_large_batches_from_a_quick_transform_are_not_bundled(paths):
    large, made = torch.empty(20_000_000, dtype=torch.uint8), []
    collate = tio.Collate(transform=lambda batch: made.append(1) or {"large": large})
    loader = tio.Loader(tio.TFRecordDataset(paths, ID), 1, threads=2, collate_fn=collate)
    assert max(len(made) - taken for taken, _ in enumerate(loader, 1)) <= 4


def test_a_large_batch_is_aligned_wherever_it_lies_in_its_bundle(tmp_path, bundles_of):
    bundles_of(4)
    features = {"a": tio.Fixed(torch.float32, (6001,)), "b": tio.VarLen(torch.float32)}
    with tio.TFRecordWriter(tmp_path / "data", features) as writer:
        for n in range(12):
            writer.write({"a": [n] * 6001, "b": [n] * (6000 + n)})
    dataset = tio.TFRecordDataset(tmp_path / "data", features)
    batches = list(tio.Loader(dataset, 3))
    assert {t.data_ptr() % 64 for b in batches for t in (b["a"], b["b"].values)} == {0}
    assert plain(batches) == [plain(dataset[at : at + 3]) for at in range(0, 12, 3)]


def test_editing_a_batch_in_place_changes_no_other(paths, bundles_of):
    bundles_of(4)
    features, found = {**ID, "tokens": tio.VarLen(torch.int64)}, []
    dataset = tio.TFRecordDataset(paths, features)
    for batch in tio.Loader(dataset, 4):
        found.append(plain(batch))
        for tensor in (batch["id"], batch["tokens"].values, batch["tokens"].offsets):
            tensor.fill_(-1)
    assert found == [plain(dataset[at : at + 4]) for at in range(0, 61, 4)]


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
@pytest.mark.parametrize("byte", [-1, 9], ids=["payload", "header"])
def test_the_batches_before_a_bad_one_in_its_bundle_arrive(tmp_path, bundles_of, kind, byte):
    bundles_of(8)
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


@pytest.mark.parametrize(
    ("cpu", "wall", "size", "expected"),
    [
        (1e-5, 1e-5, 0, 16),
        (1e-5, 1e-5, 3_000_000, 4),
        (0.0018, 0.0018, 0, 5),
        (0.0018, 0.008, 0, 5),
        (0.02, 0.02, 0, 1),
        (1e-5, 0.1, 0, 1),
    ],
)
def test_a_bundle_is_sized_by_what_its_jobs_take(monkeypatch, cpu, wall, size, expected):
    done, sizes = [], []
    clocks = {"thread_time": lambda: len(done) * cpu, "perf_counter": lambda: len(done) * wall}
    monkeypatch.setattr(bundles, "time", SimpleNamespace(**clocks))

    def work(bundle):
        bundler.weigh({"a": [np.empty(size, np.uint8)], "b": "text"}, 1)
        done.extend(bundle)
        sizes.append(len(bundle))

    bundler = bundles.Bundler()
    for bundle in bundler.bundles(iter(range(300))):
        bundler.run(work, bundle)
    assert (sizes[0], sizes[-2], max(sizes)) == (1, expected, expected)
    assert done == list(range(300))
