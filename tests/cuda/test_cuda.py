import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.images import FEATURES, SIZE, write_images
from tests.data.test_collate import forms
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES
from torchrec_io.data.transfer.tensors import map_leaves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stock(workers, pin=False):
    return lambda dataset, size, device: DataLoader(
        dataset, size, num_workers=workers, pin_memory=pin, collate_fn=tio.Collate(device)
    )


def ours(workers):
    return lambda dataset, size, device: tio.Loader(
        dataset, size, num_workers=workers, device=device
    )


LOADERS = pytest.mark.parametrize(
    "load", [stock(0), stock(2), stock(0, True), stock(2, True), ours(0), ours(2)]
)


@LOADERS
def test_every_kind_of_value_arrives_on_the_gpu(load):
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    (batch,) = load(dataset, 3, "cuda")
    assert forms(batch, "cuda") == forms(dataset[:], "cpu")
    on_host = map_leaves(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, batch)
    assert describe(on_host) == describe(dataset[:])


@LOADERS
def test_buffers_are_not_reused_under_a_busy_stream(load, tmp_path):
    loader = load(tio.TFRecordDataset(write_images(tmp_path), FEATURES), 40, "cuda")
    work, sums = torch.rand(4096, 4096, device="cuda"), []
    for _ in range(20):
        for batch in loader:
            for _ in range(5):  # The host runs far ahead, and frees each batch before it is read.
                work @ work
            sums.append(batch["image"].sum(1))
    assert torch.cat(sums).tolist() == [n * SIZE for n in range(200)] * 20


@LOADERS
def test_plain_cuda_is_the_gpu_that_the_rank_chose(load, tmp_path):
    last = torch.cuda.device_count() - 1
    loader = load(tio.TFRecordDataset(write_images(tmp_path), FEATURES), 100, "cuda")
    with torch.cuda.device(last):
        assert {batch["image"].device.index for batch in loader} == {last}


def test_ragged_can_be_pinned():
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    (batch,) = DataLoader(dataset, 3, num_workers=1, pin_memory=True)
    assert batch["tokens"].values.is_pinned()
    assert batch["tokens"].offsets.is_pinned()
