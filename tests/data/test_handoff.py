import gc
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import torchrec_io as tio
from tests.data.images import FEATURES, is_intact, write_images
from tests.features.expected import SPECS, describe
from tests.support import FIXTURES, ids, open_files, write
from torchrec_io.data.transfer import slabs
from torchrec_io.data.transfer import workers as handoff

pytestmark = pytest.mark.skipif(not slabs.AVAILABLE, reason="needs memfd_create")


@pytest.fixture
def dataset(tmp_path):
    return tio.TFRecordDataset(write_images(tmp_path), FEATURES)


def mapped_slabs():
    return Path("/proc/self/maps").read_text().count("memfd:torchrec_io")


@pytest.fixture(autouse=True)
def no_slab_is_left():
    gc.collect()
    before = mapped_slabs()
    yield
    gc.collect()
    torch.multiprocessing.reductions.shared_cache.free_dead_references()
    assert mapped_slabs() <= before


@pytest.mark.parametrize("available", [True, False], ids=["slabs", "fallback"])
@pytest.mark.parametrize("collate", [None, tio.Collate()])
def test_every_kind_of_value_arrives_as_a_plain_dict(monkeypatch, available, collate):
    monkeypatch.setattr(slabs, "AVAILABLE", available)
    dataset = tio.TFRecordDataset(FIXTURES / "specs.tfrecord", SPECS)
    for indices in ([0, 1, 2], [0, 1, 2] * 300):
        (batch,) = DataLoader(dataset, batch_sampler=[indices], num_workers=1, collate_fn=collate)
        assert type(batch) is dict
        assert describe(batch) == describe(dataset[indices])


def test_2000_kept_batches_stay_intact_with_few_open_files(dataset, few_files):
    order = list(range(200)) * 20
    batches = list(DataLoader(dataset, 2, sampler=order, num_workers=2))
    assert not multiprocessing.active_children()
    assert len(batches) == 2000
    assert ids(batches) == order
    assert all(map(is_intact, batches))


def test_slabs_are_recycled_even_if_the_labels_are_kept(dataset):
    labels, addresses = [], set()
    for batch in DataLoader(dataset, 2, num_workers=2):
        assert is_intact(batch)
        labels.append(batch["id"])
        addresses.add(batch["image"].data_ptr())
        assert 0 < mapped_slabs() <= 16
    assert len(addresses) <= 16
    assert torch.cat(labels).tolist() == list(range(200))


@pytest.mark.parametrize(
    "view", [lambda t: t[1, 5:9], lambda t: t.numpy()[1, :4], lambda t: t.detach().T[:4, 1]]
)
def test_a_view_kept_past_the_epoch_is_never_overwritten(dataset, view):
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True)
    kept = [view(batch["image"]) for step, batch in enumerate(loader) if step % 10 == 0]
    assert all(map(is_intact, loader))
    assert [each.tolist() for each in kept] == [[n] * 4 for n in range(1, 200, 20)]


def check_later(batch, queue, go):
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    batch = batch or queue.get()
    go.wait()
    os._exit(0 if is_intact(batch) else 1)


@pytest.mark.parametrize("inherited", [True, False], ids=["by fork", "by queue"])
def test_a_batch_in_another_process_is_never_overwritten(dataset, inherited):
    context = multiprocessing.get_context("fork")
    queue, go = context.SimpleQueue(), context.Event()
    batches = iter(DataLoader(dataset, 2, num_workers=1))
    batch = next(batches)
    child = context.Process(target=check_later, args=(batch if inherited else None, queue, go))
    child.start()
    if not inherited:
        queue.put(batch)
    del batch
    assert all(map(is_intact, batches))
    go.set()
    child.join()
    assert child.exitcode == 0


def test_what_a_worker_keeps_or_rearranges_arrives_right(dataset):
    first = []

    def collate(samples):
        batch = default_collate(samples)
        first.append(first[0] if first else batch["image"])
        batch.update(first=first[0], again=batch["image"], turned=batch["image"].T)
        return batch

    for batch in DataLoader(dataset, 2, num_workers=1, collate_fn=collate):
        assert is_intact(batch)
        assert torch.equal(batch["again"], batch["turned"].T)
        assert batch["first"][:, -1].tolist() == [0, 1]


def file_behind(tensor):
    """Return the name of the file that this process has mapped where a tensor lies."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, _, _, _, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return "".join(name)
    return ""


def test_a_killed_worker_raises_and_leaks_nothing(dataset, tmp_path):
    assert len(list(DataLoader(dataset, 100, num_workers=1))) == 2
    gc.collect()
    before = open_files()

    def collate(samples):
        if (batch := default_collate(samples))["id"][0] == 100:
            (tmp_path / "held").write_text(file_behind(batch["image"]))
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    with pytest.raises(RuntimeError, match="worker"):
        for batch in DataLoader(dataset, 2, num_workers=2, collate_fn=collate):
            assert is_intact(batch)
    gc.collect()
    assert open_files() <= before + 4  # The queues close their pipes in their own time.
    # Shared memory that has a name outlives a process that could not remove it.
    held = (tmp_path / "held").read_text()
    assert held.startswith("/") and not Path(held).exists()


def test_nothing_is_put_in_dev_shm(dataset, monkeypatch):
    for name in ("_share_fd_cpu_", "_share_filename_cpu_", "_new_shared"):
        monkeypatch.setattr(torch.UntypedStorage, name, None)
    for collate in (
        None,
        tio.Collate(transform=lambda batch: dict(batch, twice=batch["image"] * 2)),
    ):
        batches = list(DataLoader(dataset, 50, num_workers=2, collate_fn=collate, timeout=60))
        assert ids(batches) == list(range(200)) and all(map(is_intact, batches))
        large = [value for batch in batches for name, value in batch.items() if name != "id"]
        assert set(map(file_behind, large)) == {"/memfd:torchrec_io (deleted)"}


@pytest.mark.parametrize("late", [False, True], ids=["parsing", "sending"])
def test_running_out_of_shared_memory_raises(dataset, late):
    def collate(samples):
        batch = default_collate(samples)
        batch["extra"] = torch.zeros(10**6)
        return batch

    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6 if late else 1000,) * 2)

    with pytest.raises(MemoryError, match="shared memory"):
        list(
            DataLoader(
                dataset, 2, num_workers=1, collate_fn=collate, worker_init_fn=limit, timeout=60
            )
        )


def test_a_value_that_cannot_be_pickled_raises_rather_than_hangs(dataset):
    collate = tio.Collate(transform=lambda batch: batch | {"f": lambda: None})
    with pytest.raises(Exception, match="handed over a batch"):
        list(DataLoader(dataset, 2, num_workers=1, collate_fn=collate, timeout=60))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_numpy_view_survives_its_tensor_being_shared(dataset, workers):
    batches = iter(DataLoader(dataset, 2, num_workers=workers))
    image = next(batches)["image"]
    view = image.numpy()
    image.share_memory_()
    del image
    assert all(map(is_intact, batches))
    assert view[:, 0].tolist() == [0, 1]


def test_tuples_travel_in_slabs_too(dataset, few_files):
    collate = tio.Collate(transform=lambda batch: (batch["id"], batch["image"]))
    batches = list(
        DataLoader(dataset, sampler=list(range(200)) * 2, num_workers=1, collate_fn=collate)
    )
    assert {type(batch) for batch in batches} == {tuple}
    assert all(is_intact({"id": labels, "image": images}) for labels, images in batches)


@pytest.mark.parametrize("size", [3, 50_000])
def test_ragged_values_keep_their_keys_among_tensors(size):
    def rows(first):
        return tio.Ragged(torch.arange(first, first + size), torch.tensor([0, first, size]))

    def make():
        return {"a": rows(1), "b": torch.ones(size), "c": rows(2), "d": torch.tensor(7)}

    (batch,) = DataLoader([0], num_workers=1, collate_fn=lambda _: handoff.for_main_process(make()))
    assert [(name, type(value)) for name, value in batch.items()] == [
        (name, type(value)) for name, value in make().items()
    ]
    assert describe(batch) == describe(make())


def test_kept_bare_samples_need_no_descriptor_each(tmp_path, few_files):
    path = write(tmp_path / "bare", [bytes([i % 256] * 4) for i in range(600)])
    dataset = tio.TFRecordDataset(path, tio.Raw("uint8", 4))
    batches = list(tio.Loader(dataset, 100, num_workers=1, collate_fn=list))
    firsts = [int(sample[0]) for batch in batches for sample in batch]
    assert firsts == [i % 256 for i in range(600)]
