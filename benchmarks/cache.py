"""`cache=True` against a server that takes 20 ms a request: `python -m benchmarks.cache`."""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torchrec_io as tio
from tests.storage.servers import serve

from . import measure, workloads

WORKLOADS = ("clicks", "raw images", "spectrograms")
MEGABYTES, LATENCY, RUNS, EPOCHS = 100, 0.02, 5, 3


@contextmanager
def empty_cache(bound: int | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=measure.DATA) as folder:
        os.environ.update(TORCHREC_IO_CACHE=folder, TORCHREC_IO_CACHE_BYTES=str(bound or ""))
        yield Path(folder)


def seconds(loader: Any, epochs: int) -> float:
    start = time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            pass
    return time.perf_counter() - start


def later_epochs(server: Any, files: list[str], urls: list[str], name: str) -> dict[str, Any]:
    """Records a second after the first epoch, and from local files, in alternating runs."""
    workload = workloads.WORKLOADS[name]
    features, size = workloads.specs(workload), workload.batch_size
    with empty_cache():
        local = tio.TFRecordDataset(files, features)
        cached = tio.TFRecordDataset(urls, features, cache=True)
        loaders = {
            "local": tio.Loader(local, size, shuffle=True),
            "cached": tio.Loader(cached, size, shuffle=True),
        }
        for loader in loaders.values():
            seconds(loader, 1)
        server.sent, runs = 0, {side: [] for side in loaders}
        for _ in range(RUNS):
            for side, loader in loaders.items():
                runs[side].append(round(EPOCHS * len(local) / seconds(loader, EPOCHS)))
    return {**runs, "later_bytes": server.sent}


def two_ranks(server: Any, urls: list[str], name: str) -> int:
    """Bytes that two ranks with two workers each download, to open the data and for two epochs."""
    workload = workloads.WORKLOADS[name]

    def train(rank: int) -> None:
        dataset = tio.TFRecordDataset(urls, workloads.specs(workload), cache=True)
        options = {"shuffle": True, "num_workers": 2, "rank": rank, "world_size": 2}
        seconds(tio.Loader(dataset, workload.batch_size, **options), 2)

    with empty_cache():
        server.sent = 0
        ranks = [multiprocessing.Process(target=train, args=(rank,)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    return server.sent


def peak_size(folder: Path, work: Callable[[], None]) -> int:
    """Return the most that a folder held, by length or by blocks, at looks 20 ms apart."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            with suppress(FileNotFoundError):
                found = [path.stat() for path in folder.rglob("*")]
                peak = max(peak, sum(max(each.st_size, 512 * each.st_blocks) for each in found))

    (watcher := threading.Thread(target=watch)).start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak


def half_bound(files: list[str], urls: list[str], bound: int) -> dict[str, Any]:
    """Compare every record with the local file's, in a shuffled epoch."""
    import torch

    with empty_cache():
        expected = tio.TFRecordDataset(files, bytes)[:]
    wrong = 0

    def epoch() -> None:
        nonlocal wrong
        dataset = tio.TFRecordDataset(urls, bytes, cache=True)
        # Eight batches, in which neighbours share requests: all that matters here is the bytes.
        for batch in torch.randperm(len(expected)).chunk(8):
            pairs = zip(batch.tolist(), dataset[batch], strict=True)
            wrong += sum(found != expected[number] for number, found in pairs)

    with empty_cache(bound) as folder:
        return {"bound": bound, "peak": peak_size(folder, epoch), "wrong_records": wrong}


def run(name: str, megabytes: int) -> dict[str, Any]:
    files = workloads.prepare(name, measure.DATA, megabytes)
    measure.warm(files)
    size = sum(map(os.path.getsize, files))
    with serve(Path(files[0]).parent) as server:
        server.latency = LATENCY
        urls = [f"{server.url}/{Path(file).name}" for file in files]
        return {
            "bytes": size,
            **later_epochs(server, files, urls, name),
            "two_ranks_bytes": two_ranks(server, urls, name),
            **half_bound(files, urls, size // 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=MEGABYTES)
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "cache.json")
    args, results = parser.parse_args(), {}
    multiprocessing.set_start_method("fork")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    measure.DATA.mkdir(exist_ok=True)
    for name in WORKLOADS:
        results[name] = run(name, args.megabytes)
        print(name, results[name], flush=True)
    measure.save(args.output, {"workloads": results})


if __name__ == "__main__":
    main()
