"""The order of the calls to CUDA, on a pretend GPU. tests/cuda runs the same on a real one."""

import dataclasses
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.images import FEATURES, SIZE, is_intact, write_images
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ids, plain
from torchrec_io.data.transfer import device, gpu


class Pretend(gpu.Link):
    """Its memory is the host's. A copy is made only when it is waited for, as late as can be."""

    def __init__(self, device):
        super().__init__(torch.device("cpu"))
        self.calls, self.blocks, self.events = [], [], []
        self.is_stalled = False
        self.copied = threading.Semaphore(0)

    def _note(self, name, subject):
        self.calls.append((name, subject, threading.current_thread() is threading.main_thread()))

    def pinned(self, size):
        self.blocks.append(torch.full((size,), 0xEE, dtype=torch.uint8))
        return self.blocks[-1]

    def copy(self, sources):
        copies = [torch.full_like(source, 0xDD) for source in sources]
        self.events.append(event := SimpleNamespace(pairs=list(zip(copies, sources, strict=True))))
        event.query = lambda: not event.pairs
        self._note("copy", id(event))
        self.copied.release()
        return copies, event

    def wait(self, event):
        self._note("wait", id(event))
        if not self.is_stalled:
            self.run(event)

    def run(self, event):
        for target, source in event.pairs:
            target.copy_(source)
        event.pairs = []

    def record_stream(self, tensor):
        self._note("record_stream", tensor.untyped_storage().data_ptr())


@pytest.fixture
def links(monkeypatch):
    made = []
    monkeypatch.setattr(gpu, "link_to", lambda to: made.append(Pretend(to)) or made[-1])
    device._transfer.cache_clear()
    yield made
    device._transfer.cache_clear()


@pytest.fixture
def images(tmp_path):
    return tio.TFRecordDataset(write_images(tmp_path), FEATURES)


def ours(**mode):
    def load(dataset, size, collate_fn=None):
        return tio.Loader(dataset, size, device="meta", collate_fn=collate_fn, **mode)

    return load


def stock(workers):
    def load(dataset, size):
        return DataLoader(dataset, size, collate_fn=tio.Collate("meta"), num_workers=workers)

    return load


WAYS = {"threads": ours(threads=3), "workers": ours(num_workers=2), "inline": ours(threads=0)}
OURS = pytest.mark.parametrize("load", WAYS.values(), ids=WAYS)
WAYS = WAYS | {"Collate": stock(0), "Collate, workers": stock(2)}
ALL_WAYS = pytest.mark.parametrize("load", WAYS.values(), ids=WAYS)


@ALL_WAYS
def test_every_kind_of_value_arrives(links, load):
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    (batch,) = load(dataset, 3)
    assert describe(dict(batch)) == describe(dataset[:])
    assert len(links[0].events) == 1


@ALL_WAYS
def test_a_batch_is_copied_then_waited_for_then_recorded(links, images, load):
    loader = load(images, 10)
    for batch in (batches := [*loader, *loader]):
        assert is_intact(batch)
        assert batch["id"].untyped_storage().nbytes() < SIZE  # It does not keep the images alive.
    (link,) = links  # So one side stream serves every epoch.
    on_loop = [(name, subject) for name, subject, _ in link.calls if name != "copy"]
    assert [name for name, _ in on_loop] == ["wait", "record_stream", "record_stream"] * 40
    assert [subject for _, subject in on_loop[::3]] == list(map(id, link.events))
    recorded = [[on_loop[at + 1][1], on_loop[at + 2][1]] for at in range(0, len(on_loop), 3)]
    delivered = [[batch["id"].data_ptr(), batch["image"].data_ptr()] for batch in batches]
    if load is WAYS["Collate, workers"]:  # It copies batches as they arrive, in any order.
        recorded, delivered = sorted(recorded), sorted(delivered)
    assert recorded == delivered
    assert len(link.blocks) <= 16


@pytest.mark.parametrize("way", ["threads", "workers"])
def test_the_loop_starts_the_copy_of_the_next_batch_and_no_more(links, images, way):
    for step, _ in enumerate(WAYS[way](images, 50)):
        for _ in range([2, 1, 1, 0][step]):
            assert links[0].copied.acquire(timeout=20)
        assert not links[0].copied.acquire(timeout=0.05)
    calls = {(name, on_loop) for name, _, on_loop in links[0].calls}
    assert calls == {("copy", True), ("wait", True), ("record_stream", True)}


@pytest.mark.parametrize("way", ["threads", "inline"])
@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
def test_large_tensors_are_parsed_straight_into_pinned_memory(
    links, tmp_path, monkeypatch, way, kind
):
    reserved, reserve = [], device.PinnedPool.reserve
    monkeypatch.setattr(
        device.PinnedPool,
        "reserve",
        lambda pool, size: reserved.append(size) or reserve(pool, size),
    )
    assert all(map(is_intact, WAYS[way](kind(write_images(tmp_path), FEATURES), 10)))
    assert reserved == [256] * 20  # Only the ids were copied there.


@ALL_WAYS
@pytest.mark.parametrize("bound", [None, 2_000_000])
def test_a_block_is_not_reused_before_its_copy_ends(links, images, monkeypatch, load, bound):
    monkeypatch.setattr(device, "MAX_PINNED_BYTES", bound or device.MAX_PINNED_BYTES)
    copy = Pretend.copy

    def copy_pageable_at_once(link, sources):  # As CUDA does.
        link.is_stalled, blocks = True, {block.data_ptr() for block in link.blocks}
        is_pinned = [source.untyped_storage().data_ptr() in blocks for source in sources]
        return copy(link, [s if p else s.clone() for s, p in zip(sources, is_pinned, strict=True)])

    monkeypatch.setattr(Pretend, "copy", copy_pageable_at_once)
    batches = list(load(images, 10))
    for event in links[0].events:
        links[0].run(event)
    assert ids(batches) == list(range(200))
    assert all(map(is_intact, batches))
    total = sum(map(len, links[0].blocks))
    assert 0 < total <= bound if bound else total > 200 * SIZE


def test_pinned_memory_does_not_grow_over_many_epochs(links, images):
    loader = tio.Loader(images, 10, device="meta", threads=4)
    for _ in range(30):
        assert all(map(is_intact, loader))
    assert sum(map(len, links[0].blocks)) <= 16 << 20


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: object
    name: str = "mine"


def unusual(size):
    def collate(samples):
        photos = torch.arange(2 * 3 * size * size).view(2, 3, size, size)
        return Frozen(
            {
                "last": photos.to(memory_format=torch.channels_last),
                "turned": photos[0, 0].T,
                "sliced": photos[:, :, ::2],
                "packed": pack_sequence([torch.ones(1), torch.arange(3.0)], enforce_sorted=False),
                "sparse": torch.eye(2).to_sparse(),
                "empty": torch.zeros(0, 3),
            }
        )

    return collate


@OURS
@pytest.mark.parametrize("size", [4, 200])
def test_containers_and_memory_formats_arrive_whole(links, images, load, size):
    batch, made = next(iter(load(images, 2, unusual(size)))), unusual(size)(None).values
    assert (type(batch), batch.name) == (Frozen, "mine")
    for name in ("last", "turned", "sliced", "empty"):
        assert torch.equal(batch.values[name], made[name])
        assert batch.values[name].stride() == made[name].clone().stride()
    assert plain(unpack_sequence(batch.values["packed"])) == [[1], [0, 1, 2]]
    assert batch.values["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]


def test_all_but_a_packed_sequences_batch_sizes_is_on_the_device(images):
    values = next(iter(tio.Loader(images, 2, collate_fn=unusual(4), device="meta"))).values
    assert [tensor.is_meta for tensor in values.pop("packed")] == [True, False, True, True]
    assert all(tensor.is_meta for tensor in values.values())


def test_editing_one_tensor_does_not_upset_autograd_about_another(links):
    (batch,) = tio.Loader(tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS), 3, device="meta")
    weight = torch.ones((), requires_grad=True)
    loss = (batch["matrix"] * weight).sum()
    batch["optional"] += 1
    loss.backward()
    assert weight.grad == batch["matrix"].sum()


def test_no_tensor_is_an_autograd_view_of_its_buffer(links, images):
    (batch,) = tio.Loader(tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS), 3, device="meta")
    others = next(iter(tio.Loader(images, 2, collate_fn=unusual(4), device="meta"))).values
    for tensor in (batch["int"], batch["matrix"], others["last"]):
        assert tensor.detach_()._base is None
