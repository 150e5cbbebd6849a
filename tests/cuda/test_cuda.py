import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.images import FEATURES, SIZE, is_intact, write_images
from tests.data.test_collate import forms
from tests.data.test_transfer import unusual
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ids
from torchrec_io.data.transfer import device
from torchrec_io.data.transfer.device import _transfer, transfer_to
from torchrec_io.data.transfer.tensors import map_leaves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stock(workers, pin=False):
    return lambda dataset, size, device: DataLoader(
        dataset, size, num_workers=workers, pin_memory=pin, collate_fn=tio.Collate(device)
    )


def ours(**mode):
    return lambda dataset, size, device: tio.Loader(dataset, size, device=device, **mode)


class Subclass(tio.Collate):
    def __call__(self, samples):
        return dict(super().__call__(samples))


def overridden(dataset, size, device):
    return tio.Loader(dataset, size, collate_fn=Subclass(device))


@pytest.fixture
def images(tmp_path):
    return tio.TFRecordDataset(write_images(tmp_path), FEATURES)


WAYS = {
    "Collate": stock(0),
    "Collate, workers": stock(2),
    "Collate, pin_memory": stock(0, True),
    "Collate, workers, pin_memory": stock(2, True),
    "Loader, no threads": ours(threads=0),
    "Loader": ours(threads=4),
    "Loader, workers": ours(num_workers=2),
    "Loader, subclass": overridden,
}
LOADERS = pytest.mark.parametrize("load", WAYS.values(), ids=WAYS)


@LOADERS
def test_every_kind_of_value_arrives_on_the_gpu(load):
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    (batch,) = load(dataset, 3, "cuda")
    assert forms(batch, "cuda") == forms(dataset[:], "cpu")
    on_host = map_leaves(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, batch)
    assert describe(on_host) == describe(dataset[:])


@LOADERS
def test_buffers_are_not_reused_under_a_busy_stream(load, images):
    loader = load(images, 40, "cuda")
    work, sums = torch.rand(4096, 4096, device="cuda"), []
    for _ in range(8):
        for batch in loader:
            for _ in range(5):  # The host runs far ahead, and frees each batch before it is read.
                work @ work
            sums.append(batch["image"].sum(1))
    assert torch.cat(sums).tolist() == [n * SIZE for n in range(200)] * 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@LOADERS
def test_plain_cuda_is_the_gpu_that_the_rank_chose(load, images):
    last = torch.cuda.device_count() - 1
    loader = load(images, 100, "cuda")
    with torch.cuda.device(last):
        assert {batch["image"].device.index for batch in loader} == {last}


def test_ragged_can_be_pinned():
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    (batch,) = DataLoader(dataset, 3, num_workers=1, pin_memory=True)
    assert batch["tokens"].values.is_pinned()
    assert batch["tokens"].offsets.is_pinned()


@pytest.mark.parametrize("way", [way for way in WAYS if way != "Collate, workers, pin_memory"])
def test_a_batch_is_ready_on_a_stream_of_the_loops_own(images, way):
    work, sums = torch.rand(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            for batch in WAYS[way](images, 20, "cuda"):
                sums.append(batch["image"].sum(1))  # Before the copy could have ended by luck,
                for _ in range(5):
                    work @ work
                sums[-1] += batch["image"].sum(1)  # and long after the batch was let go.
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == [2 * n * SIZE for n in range(200)] * 4


def test_pinned_memory_is_not_reused_while_its_copy_is_held_up(images):
    loader, work = tio.Loader(images, 10, device="cuda"), torch.rand(8192, 8192, device="cuda")
    assert len(list(loader)) == 20
    torch.cuda.synchronize()
    with torch.cuda.stream(transfer_to(torch.device("cuda"))._link._stream):
        for _ in range(20):
            work @ work
    batches = [{name: value.cpu() for name, value in batch.items()} for batch in list(loader)]
    assert ids(batches) == list(range(200))
    assert all(map(is_intact, batches))


@pytest.mark.parametrize("bound", [0, 1 << 20, device.MAX_PINNED_BYTES])
def test_memory_stays_within_its_bound_over_many_epochs(images, monkeypatch, bound):
    torch.cuda.synchronize()
    _transfer.cache_clear()  # So that the blocks of earlier tests do not count.
    monkeypatch.setattr(device, "MAX_PINNED_BYTES", bound)
    loader, reserved = tio.Loader(images, 10, device="cuda", threads=4), []
    for _ in range(30):
        assert all(is_intact({name: value.cpu() for name, value in b.items()}) for b in loader)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[5] + (4 << 20)
    assert transfer_to(torch.device("cuda"))._pinned.nbytes <= min(bound, 16 << 20)


@pytest.mark.parametrize("workers", [0, 1])
def test_containers_and_memory_formats_arrive_whole(images, workers):
    loader = tio.Loader(images, 2, collate_fn=unusual(200), device="cuda", num_workers=workers)
    found, made = next(iter(loader)).values, unusual(200)(None).values
    assert found["last"].is_cuda and found["last"].is_contiguous(memory_format=torch.channels_last)
    for name in ("last", "turned", "sliced", "empty", "sparse"):
        assert torch.equal(found[name].to_dense().cpu(), made[name].to_dense())
    packed = found["packed"]._replace(data=found["packed"].data[:, None])
    assert torch.nn.GRU(1, 2).cuda()(packed)[1].shape == (1, 2, 2)


def test_workers_can_be_forked_while_a_loader_runs(images):
    for _ in tio.Loader(images, 25, device="cuda"):
        assert all(map(is_intact, DataLoader(images, 50, num_workers=2, timeout=60)))


def test_a_graph_can_be_captured_while_a_loader_runs(images):
    graph, image = torch.cuda.CUDAGraph(), torch.zeros(2, SIZE, dtype=torch.uint8, device="cuda")
    totals = []
    for step, batch in enumerate(tio.Loader(images, 2, device="cuda")):
        if step == 0:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                total = image.sum(1)
        image.copy_(batch["image"])
        graph.replay()
        totals += total.tolist()
    assert totals == [n * SIZE for n in range(200)]
