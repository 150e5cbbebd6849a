"""The way to a device, which "meta" takes as a GPU does. tests/cuda runs it on a real one."""

import copy
import os
import pickle
from collections import namedtuple

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only
from torch.utils.data import ConcatDataset, DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

import torchrec_io as tio
from tests.features.expected import SPECS
from tests.support import FIXTURES, plain
from torchrec_io.data.batch.rows import Block
from torchrec_io.data.transfer.gpu import Link
from torchrec_io.data.transfer.tensors import map_leaves

PATH = FIXTURES / "specs.tfrecord"


@pytest.fixture
def dataset():
    return tio.TFRecordDataset(PATH, SPECS)


def forms(batch, device_type):
    def form(leaf):
        assert not torch.is_tensor(leaf) or leaf.device.type == device_type
        return (leaf.dtype, leaf.shape) if torch.is_tensor(leaf) else leaf

    found = map_leaves(form, batch)
    return {k: vars(v) if isinstance(v, tio.Ragged) else v for k, v in found.items()}


def normalise(batch):
    assert (batch["jpeg"].device.type, batch["jpeg"].dtype) == ("meta", torch.uint8)
    return batch["jpeg"] / 255, os.getpid()


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_small_batch_goes_over_in_one_copy_from_the_main_process(dataset, monkeypatch, context):
    sends, send = [], Link.copy
    monkeypatch.setattr(Link, "copy", lambda self, what: sends.extend(what) or send(self, what))
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    (batch,) = DataLoader(dataset, 3, collate_fn=tio.Collate("meta"), **workers)
    assert forms(batch, "meta") == forms(dataset[:], "cpu")
    assert len(sends) == 1
    assert batch["int"].untyped_storage()._cdata == batch["tokens"].values.untyped_storage()._cdata
    ((images, pid),) = DataLoader(
        dataset, 3, collate_fn=tio.Collate("meta", transform=normalise), **workers
    )
    assert (images.dtype, pid) == (torch.float32, os.getpid())


@pytest.mark.parametrize(
    "transform", [None, lambda b: (b["int"],), lambda b: [b["int"]], lambda b: b["int"]]
)
def test_pin_memory_leaves_a_delivered_batch_alone(dataset, transform):
    batch = tio.Collate("meta", transform=transform)(dataset.__getitems__([0]))
    assert len(pin_memory(batch)) == len(batch)
    assert type(pickle.loads(pickle.dumps(batch))) in (dict, tuple, list, torch.Tensor)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("transform", [None, lambda sample: (sample["int"], sample["text"])])
def test_it_takes_the_batches_of_a_stream(workers, transform):
    stream = tio.TFRecordStream(PATH, SPECS, batch_size=3, transform=transform)
    (batch,) = DataLoader(stream, None, collate_fn=tio.Collate("meta"), num_workers=workers)
    numbers = batch[0] if transform else batch["int"]
    assert (numbers.shape, numbers.is_meta) == ((3,), True)


def test_a_copy_of_a_collate_outlives_the_original(dataset):
    for clone in (copy.deepcopy, lambda collate: pickle.loads(pickle.dumps(collate))):
        collate = clone(tio.Collate("meta", transform=normalise))
        assert next(iter(DataLoader(dataset, 3, collate_fn=collate, num_workers=1)))[0].is_meta


def test_plain_dicts_are_batched_by_the_features_given():
    features = {"words": SPECS["words"], "tokens": SPECS["tokens"]}
    both = ConcatDataset([tio.TFRecordDataset(PATH, features)] * 2)
    batch = tio.Collate(features=features)([both[2], both[4]])
    assert plain(batch) == {"words": [[b"a", b"bb"], [b"a"]], "tokens": [[0, 1, 2, 3], [0, 1]]}
    with pytest.raises(tio.FeatureError, match=r"Collate\(features="):
        tio.Collate()([both[2], both[4]])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_delivers_to_its_device(dataset, workers):
    (batch,) = tio.Loader(dataset, 3, device="meta", num_workers=workers)
    assert forms(batch, "meta") == forms(dataset[:], "cpu")
    for where, collate_where in [("meta", None), (None, "meta")]:
        collate = tio.Collate(collate_where, transform=normalise)
        ((images, pid),) = tio.Loader(
            dataset, 3, device=where, collate_fn=collate, num_workers=workers
        )
        assert (images.is_meta, pid) == (True, os.getpid())


def test_asking_for_cuda_without_it_fails_at_once(dataset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for ask in (lambda: tio.Collate("cuda"), lambda: tio.Loader(dataset, 2, device="cuda:1")):
        with pytest.raises(RuntimeError, match=r"needs CUDA.*Leave out device="):
            ask()


def test_a_wrapped_collate_still_delivers_or_warns(dataset):
    collate = tio.Collate("meta")
    for wrap in (
        lambda s: collate(s) | {"n": 1},
        lambda s: {"n": 1} | collate(s),
        lambda s: collate(s).copy(),
    ):
        assert next(iter(DataLoader(dataset, 3, collate_fn=wrap, num_workers=1)))["int"].is_meta

    def take_apart(samples):
        with pytest.warns(UserWarning, match="taken apart"):
            return {**collate(samples)}

    assert next(iter(DataLoader(dataset, 3, collate_fn=take_apart, num_workers=1)))["int"].is_cpu


def test_a_loop_can_go_on_after_a_transform_has_failed(dataset):
    divisors = iter([0, 1, 1])
    collate = tio.Collate("meta", transform=lambda batch: 1 / next(divisors))
    batches = iter(DataLoader(dataset, collate_fn=collate, num_workers=1, timeout=60))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1, 1]


Pair = namedtuple("Pair", "left right")


def test_a_batch_that_is_a_namedtuple_stays_one():
    stream = tio.TFRecordStream(
        PATH, SPECS, batch_size=3, transform=lambda s: Pair(s["int"], s["int"])
    )
    (batch,) = DataLoader(stream, None, collate_fn=tio.Collate("meta"))
    assert (batch.left.shape, batch.right.is_meta) == ((3,), True)


def test_rows_and_delivered_batches_act_as_plain_containers(dataset):
    rows = dataset.__getitems__([0, 1])
    for tree in (tio.Collate("meta")(rows), rows[0], rows[1].copy(), type(rows[0])({**rows[1]})):
        assert tree_map_only(torch.Tensor, torch.numel, tree)["matrix"] in (6, 12)
    assert len(rows * 2) == len(rows.copy() + rows) == 4


def test_a_delivered_batch_can_be_copied_and_walked_by_path(dataset):
    rows = dataset.__getitems__([0, 1])
    assert copy.deepcopy(tio.Collate("meta", transform=lambda b: b["int"])(rows)).shape == (2,)
    for tree in (tio.Collate("meta")(rows), rows[0], rows[1].copy()):
        assert "['matrix']" in [keystr(path) for path, _ in tree_flatten_with_path(tree)[0]]


class Doubled(tio.Collate):
    def __call__(self, samples):
        return super().__call__(samples)["int"].repeat(2)


@pytest.mark.parametrize("options", [{"threads": 2}, {"num_workers": 1}, {"device": "meta"}])
def test_a_loader_does_not_bypass_a_subclass(dataset, options):
    (batch,) = tio.Loader(dataset, 3, collate_fn=Doubled(), **options)
    assert (batch.shape, batch.is_meta) == ((6,), "device" in options)


def test_a_collator_gets_a_list_of_dicts_and_the_default_still_makes_none(dataset, monkeypatch):
    def collator(samples):
        assert isinstance(samples, list) and all(isinstance(each, dict) for each in samples)
        return [plain(dict(each)) for each in samples]

    expected = [plain(dataset[i]) for i in range(2)]
    for data in (dataset, tio.TFRecordStream(PATH, SPECS)):
        for loader in (DataLoader, tio.Loader):
            assert repr(next(iter(loader(data, 2, collate_fn=collator)))) == repr(expected)
    monkeypatch.delattr(Block, "sample")
    assert len(next(iter(DataLoader(dataset, 2)))["jpeg"]) == 2
