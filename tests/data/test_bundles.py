import os
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import Subset

import torchrec_io as tio
from tests.features.expected import SPECS
from tests.support import FIXTURES, ID, example, flip, id_batches, ids, ints, numbered, plain, write
from torchrec_io.data import bundles
from torchrec_io.records.batch import Records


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


@pytest.mark.parametrize("collate_fn", [None, lambda rows: [dict(row) for row in rows]])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_bundle_changes_no_batch_and_no_state(bundles_of, engine, size, collate_fn):
    dataset = tio.TFRecordDataset([FIXTURES / "specs.tfrecord"] * 4, SPECS)

    def run(threads):
        loader = tio.Loader(dataset, size, shuffle=True, threads=threads, collate_fn=collate_fn)
        return [(repr(plain(batch)), loader.state_dict()) for batch in loader]

    bundles_of(4)
    assert run(2) == run(0)


def test_without_specs_a_batch_has_only_its_own_keys(tmp_path, bundles_of):
    bundles_of(2)
    path = write(tmp_path / "data", [example(a=ints(1)), example(a=ints(2, 3), b=ints(4))])
    dataset = tio.TFRecordDataset(path)
    assert plain(list(tio.Loader(dataset, 1))) == plain(list(tio.Loader(dataset, 1, threads=0)))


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
    ("cpu", "wall", "expected"),
    [(1e-5, 1e-5, 12), (0.0014, 0.0014, 4), (0.0014, 0.006, 4), (0.01, 0.01, 1), (1e-5, 0.1, 1)],
)
def test_a_bundle_is_sized_by_the_time_that_jobs_take(monkeypatch, cpu, wall, expected):
    done = []
    clocks = {"thread_time": lambda: len(done) * cpu, "perf_counter": lambda: len(done) * wall}
    monkeypatch.setattr(bundles, "time", SimpleNamespace(**clocks))
    bundler, sizes = bundles.Bundler(), []
    for bundle in bundler.bundles(iter(range(300))):
        sizes.append(len(bundle))
        bundler.timed(done.extend, bundle)
    assert (sizes[0], sizes[-2], done) == (1, expected, list(range(300)))
