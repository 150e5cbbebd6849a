"""Shuffled reads from 2,000 shards, and from a cold page cache: `python -m benchmarks.disks`."""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import torchrec_io as tio

from . import contenders, measure, speed, workloads
from .contenders import CORES

NAME = "raw images"
WORKLOAD = workloads.WORKLOADS[NAME]
MANY = 2000
COLD_MEGABYTES, COLD_RECORDS = 2000, 20_000  # So that a run reads a small part of the data.


def resharded(files: list[str], folder: Path) -> list[str]:
    """Return the same records in `MANY` shards."""
    if not list(folder.glob("data-*")):
        dataset = tio.TFRecordDataset(files, bytes)
        folder.mkdir(exist_ok=True)
        for shard, rows in enumerate(np.array_split(np.arange(len(dataset)), MANY)):
            with tio.TFRecordWriter(folder / f"data-{shard:05d}") as writer:
                for payload in dataset[rows]:
                    writer.write(payload)
    shards = sorted(map(str, folder.glob("data-*")))
    tio.build_index(shards)
    return shards


def many_shards(runs: int) -> dict[str, list[int]]:
    """Records a second, warm. Shards are kept open only if `ulimit -n` leaves room for them."""
    few = workloads.prepare(NAME, measure.DATA, speed.MEGABYTES)
    many = resharded(few, measure.DATA / "many-shards")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    cases = {
        "4 shards": (few, 8192),
        "2,000 shards": (many, 8192),
        "2,000 shards, ulimit -n 1024": (many, 1024),
    }
    loaders = {
        name: contenders.loader(WORKLOAD, files, shuffle=True) for name, (files, _) in cases.items()
    }
    results: dict[str, list[int]] = {name: [] for name in cases}
    expected = None
    for run in range(1 + runs):
        for name, (files, limit) in cases.items():
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            measure.warm(files)
            if run:
                results[name].append(round(speed.rate(loaders[name], 1, 0)))
            else:
                found = speed.summarise(WORKLOAD, loaders[name])
                assert speed.agree(expected := expected or found, found), name
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, hard))
    return results


def preads(files: list[str], places: np.ndarray, seed: int) -> Iterator[int]:
    """Read shuffled records, and neither check nor parse them. Yields each batch's count."""
    chosen = np.random.default_rng(seed).permutation(len(places))[:COLD_RECORDS]
    batches = np.array_split(places[chosen], COLD_RECORDS // WORKLOAD.batch_size)
    with ExitStack() as stack:
        fds = [stack.enter_context(open(file, "rb")).fileno() for file in files]
        pool = stack.enter_context(ThreadPoolExecutor(CORES))

        def read(batch: np.ndarray) -> int:
            return len([os.pread(fds[file], size, at) for file, at, size in batch.tolist()])

        yield from pool.map(read, batches)


def counts(loader: Any, epoch: int) -> Iterator[int]:
    loader.set_epoch(epoch)
    for batch in loader:
        yield len(batch["label"])


def cold_rate(files: list[str], batches: Iterable[int]) -> int:
    os.sync()
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    count, start = 0, time.perf_counter()
    for size in batches:
        if (count := count + size) >= COLD_RECORDS:
            break
    return round(count / (time.perf_counter() - start))


def cold(runs: int) -> dict[str, list[int]]:
    """Records a second, for the first records after the page cache has dropped the files."""
    files = workloads.prepare(NAME, measure.DATA, COLD_MEGABYTES)
    indexes = [np.loadtxt(contenders.text_index(file), np.int64) for file in files]
    places = np.concatenate([np.insert(index, 0, n, axis=1) for n, index in enumerate(indexes)])
    stream = contenders.loader_on_stream(WORKLOAD, files, shuffle=True)
    ways: dict[str, Callable[[int], Any]] = {
        "plain pread": partial(preads, files, places),
        "Loader, shuffled": partial(counts, contenders.loader(WORKLOAD, files, shuffle=True)),
        "Loader, shuffled stream": partial(counts, stream),
    }
    results: dict[str, list[int]] = {name: [] for name in ways}
    for run in range(runs):
        for number, (name, way) in enumerate(ways.items()):
            with closing(way(run * len(ways) + number)) as batches:  # Other records each time.
                results[name].append(cold_rate(files, batches))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "disks.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    results = {"many shards": many_shards(args.runs), "cold": cold(args.runs)}
    for case, found in results.items():
        for name, rates in found.items():
            print(f"{case:12} {name:30} {statistics.median(rates):10,.0f}/s")
    measure.save(args.output, results)


if __name__ == "__main__":
    main()
