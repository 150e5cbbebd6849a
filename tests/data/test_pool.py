"""Where jobs run, and what they cannot do to the loop."""

import os
import signal
import sys
import threading
import time
import weakref
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import torchrec_io as tio
from tests.data.images import FEATURES, write_images
from tests.storage.servers import serve
from tests.support import ID, ids, numbered, python
from torchrec_io.data.transfer import gpu
from torchrec_io.features.decoder import SpecDecoder
from torchrec_io.storage import compression, threads
from torchrec_io.storage.remote import RemoteFile


@pytest.fixture
def paths(tmp_path):
    return numbered(tmp_path / "data", [40, 40])


def sources(paths, features=ID, **options):
    return [
        tio.TFRecordDataset(paths, features, **options),
        tio.TFRecordStream(paths, features, **options),
        tio.Mixture([tio.TFRecordStream(path, features, **options) for path in paths], [1, 1]),
    ]


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("mode", [{"threads": 1}, {"threads": 3}, {"num_workers": 1}], ids=str)
def test_jobs_do_not_see_the_loops_thread_or_its_modes(paths, batch_size, mode):
    loop = os.getpid(), threading.get_ident()

    def check(value):
        assert (os.getpid(), threading.get_ident()) != loop
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        return value

    for data in sources(paths, transform=check):
        with torch.autocast("cpu"), torch.inference_mode():
            loader = tio.Loader(data, batch_size, collate_fn=tio.Collate(transform=check), **mode)
            assert len(ids(loader)) == 80
    with torch.inference_mode():
        for data in sources(paths) if "threads" in mode else ():
            assert not any(b["id"].is_inference() for b in tio.Loader(data, batch_size, **mode))


def meeting(function):
    """Return a function whose first two calls must be under way at once."""
    both, calls = threading.Barrier(2, timeout=20), iter(range(10**6))

    def wrapped(*arguments, **options):
        if next(calls) < 2:
            both.wait()
        return function(*arguments, **options)

    return wrapped


@pytest.mark.parametrize("shuffle", [False, True])
def test_two_threads_inflate_two_shards_at_once(tmp_path, monkeypatch, shuffle):
    stream = tio.TFRecordStream(numbered(tmp_path, [40, 40], "GZIP"), ID, shuffle=shuffle)
    inflate, meet = compression.inflate, meeting(lambda: None)

    def inflate_together(*arguments):
        meet()
        yield from inflate(*arguments)

    monkeypatch.setattr(compression, "inflate", inflate_together)
    assert sorted(ids(tio.Loader(stream, 8, threads=2))) == list(range(80))


@pytest.mark.parametrize("kind", range(3), ids=["dataset", "stream", "mixture"])
def test_two_threads_decode_two_batches_at_once(paths, monkeypatch, kind):
    monkeypatch.setattr(SpecDecoder, "decode", meeting(SpecDecoder.decode))
    assert sorted(ids(tio.Loader(sources(paths)[kind], 8, threads=2))) == list(range(80))


def stop(_):
    raise StopIteration


class Stopping(tio.TFRecordDataset):
    def __getitem__(self, index):
        raise StopIteration


@pytest.mark.parametrize("features", [ID, bytes])
def test_stopiteration_from_user_code_is_an_error(paths, features):
    dataset, collate = tio.TFRecordDataset(paths, features), tio.Collate(transform=stop)
    stopping = [*sources(paths, features, transform=stop), Stopping(paths, features)]
    loaders = [
        *(load(data, size) for data in stopping[:3] for load, size in _LOADS),
        *(load(stopping[3], 4) for load in (DataLoader, tio.Loader)),
        tio.Loader(dataset, 4, collate_fn=stop),
        tio.Loader(dataset, 4, collate_fn=stop, num_workers=1),
        tio.Loader(dataset, 4, collate_fn=collate, device="meta"),
        DataLoader(dataset, 4, collate_fn=collate),
    ]
    for loader in loaders:
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            list(loader)


_LOADS = [(DataLoader, 4), (DataLoader, None), (tio.Loader, 4), (tio.Loader, None)]


def test_single_samples_before_a_bad_one_are_delivered(paths):
    stream, seen = tio.TFRecordStream(paths, ID, transform=lambda s: 9 // int(9 - s["id"])), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(tio.Loader(stream, threads=2))
    assert len(seen) == 9


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("device", [None, "meta"])
def test_a_fork_inherits_no_lock_that_a_job_holds(paths, device):
    lock = threading.Lock()

    def locking(sample):
        with lock:
            time.sleep(0.005)
        return sample

    loader = tio.Loader(
        tio.TFRecordDataset(paths, ID, transform=locking), 2, threads=2, device=device
    )
    batches = iter(loader)
    for _ in islice(batches, 10):
        if (child := os.fork()) == 0:
            try:
                assert not lock.locked()
                with pytest.raises(RuntimeError, match="A fork has no copy"):
                    list(batches)
                assert len(next(iter(loader))["id"]) == 2
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert len(list(batches)) == 30


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_that_drops_a_loop_leaves_its_parents_workers_running(paths):
    batches = iter(tio.Loader(tio.TFRecordDataset(paths, ID), 2, num_workers=1))
    next(batches)
    if (child := os.fork()) == 0:
        del batches
        os._exit(0)
    os.waitpid(child, 0)
    assert ids(batches) == list(range(2, 80))


@pytest.fixture
def ctrl_c():
    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("while_leaving", [False, True])
def test_ctrl_c_does_not_wait_for_a_job_that_is_stuck(paths, ctrl_c, while_leaving):
    release, stuck, ended = threading.Event(), threading.Event(), []

    def transform(sample):
        if sample["id"] == 2:
            stuck.set()
            time.sleep(0.2)
            ctrl_c()
            ended.append(release.wait(60))
        return sample

    with pytest.raises(KeyboardInterrupt):
        for _ in tio.Loader(tio.TFRecordDataset(paths, ID, transform=transform), 1, threads=1):
            if while_leaving and stuck.wait(20):
                break
        for _ in range(2000):
            time.sleep(0.01)
    assert not ended
    release.set()


@pytest.mark.parametrize("workers", [0, 1])
def test_no_python_runs_when_a_batch_is_let_go(tmp_path, workers):
    """A Ctrl-C that landed there would be printed and lost."""
    dataset, calls = tio.TFRecordDataset(write_images(tmp_path, 4), FEATURES), []
    batches = list(tio.Loader(dataset, 4, num_workers=workers))
    image = weakref.ref(batches[0]["image"].untyped_storage()._source)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    batches.clear()
    sys.setprofile(None)
    assert (image(), calls) == (None, [])


def test_python_exits_cleanly_with_a_loop_to_a_device_still_open(paths):
    script = """import sys, torch, torchrec_io as tio
torch.multiprocessing.set_start_method("fork")
busy = lambda _: (torch.rand(200, 200) @ torch.rand(200, 200)).sum()
dataset = tio.TFRecordDataset(sys.argv[1], transform=busy)
loops = [iter(tio.Loader(dataset, 8, device="meta", num_workers=n)) for n in (1, 0)]
print([len(next(batches)) for batches in loops])"""
    done = python("-c", script, paths[0])
    assert (done.stdout, done.stderr) == ("[8, 8]\n", "")


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
def test_remote_shards_are_first_read_several_at_once(tmp_path, monkeypatch, kind):
    pytest.importorskip("aiohttp")
    tio.build_index(numbered(tmp_path / "data", [3] * 8))
    read, meet = RemoteFile.read, meeting(lambda: None)

    def read_together(file, *arguments):
        if file.name.endswith(("part-00002", "part-00003")):
            meet()
        return read(file, *arguments)

    monkeypatch.setattr(RemoteFile, "read", read_together)
    with serve(tmp_path) as server:
        data = kind([f"{server.url}/data/part-{n:05d}" for n in range(8)], ID)
        assert ids(DataLoader(data, 4)) == list(range(24))


def fail(*_):
    raise RuntimeError("pretended")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("step", ["start", "setup"])
def test_an_error_in_starting_a_thread_reaches_the_loop(paths, monkeypatch, step, workers):
    start = threading.Thread.start
    if step == "start":
        ours = lambda thread: fail() if thread.name == "torchrec_io" else start(thread)  # noqa: E731
        monkeypatch.setattr(threading.Thread, "start", ours)
    else:
        monkeypatch.setattr(gpu, "thread_setup", lambda device: fail)
    with pytest.raises(RuntimeError, match="pretended"):
        list(tio.Loader(tio.TFRecordDataset(paths, ID), 4, device="meta", num_workers=workers))


@pytest.mark.parametrize(
    ("device", "current", "expected"),
    [("cuda:3", 0, [3]), ("cuda:0", 2, [0]), (None, 2, [2]), (None, 0, []), ("meta", 0, [])],
)
def test_threads_choose_the_loaders_gpu_and_touch_no_other(monkeypatch, device, current, expected):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    gpu.thread_setup(device and torch.device(device))()
    assert chosen == expected


def test_a_handlers_exit_is_not_lost_while_a_loop_closes(paths, ctrl_c):
    signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
    stuck, release = threading.Event(), threading.Event()

    def transform(sample):
        if sample["id"] == 2:
            stuck.set()
            time.sleep(0.2)
            ctrl_c()
            release.wait(60)
        return sample

    with pytest.raises(SystemExit):
        for _ in tio.Loader(tio.TFRecordDataset(paths, ID, transform=transform), 1, threads=1):
            if stuck.wait(20):
                break
        for _ in range(2000):
            time.sleep(0.01)
    release.set()


def test_a_loop_never_replaces_the_handler_of_ctrl_c(paths, monkeypatch):
    monkeypatch.setattr(signal, "signal", fail)
    assert ids(islice(tio.Loader(tio.TFRecordDataset(paths, ID), 4, threads=2), 1)) == [0, 1, 2, 3]


def test_leaving_a_loop_stops_its_filter(tmp_path):
    calls, has_left = [], threading.Event()

    def rare(sample):
        if sample["id"] >= 100:
            calls.append(has_left.wait(20))
        return sample["id"] < 24

    stream = tio.TFRecordStream(numbered(tmp_path, [2000]), ID, filter=rare)
    before = set(threading.enumerate())
    batches = iter(tio.Loader(stream, 8, threads=3))
    assert ids([next(batches)]) == list(range(8))  # It did not wait for the rest to be filtered.
    ours = set(threading.enumerate()) - before
    batches.close()
    has_left.set()
    for thread in ours:
        thread.join(20)
    assert len(calls) <= 3 and all(calls)


@pytest.mark.parametrize("kind", [tio.TFRecordDataset, tio.TFRecordStream])
@pytest.mark.parametrize("count", [0, 2])
def test_a_loop_that_ends_stops_its_retries(tmp_path, monkeypatch, ctrl_c, kind, count):
    pytest.importorskip("aiohttp")
    tio.build_index(numbered(tmp_path / "data", [4000] * 2))
    began, waiting, pause = iter([True]), set(), threads.pause

    def retry_for_long(*_):
        waiting.add(threading.current_thread())
        if next(began, False):
            threading.Timer(0.2, ctrl_c).start()
        pause(60)

    with serve(tmp_path) as server:
        data = kind([f"{server.url}/data/part-{n:05d}" for n in range(2)], ID)
        assert len(ids(tio.Loader(data, 500))) == 8000
        monkeypatch.setattr(RemoteFile, "read_into", retry_for_long)
        with pytest.raises(KeyboardInterrupt):
            list(tio.Loader(data, 500, threads=count))
    for thread in waiting - {threading.current_thread()}:
        thread.join(20)
        assert not thread.is_alive()
