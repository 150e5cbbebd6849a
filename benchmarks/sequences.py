"""Packed rows, length buckets and samplers: `python -m benchmarks.sequences`."""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from . import measure, packing, speed, workloads
from .contenders import CORES
from .packing import BATCH, PACKERS, ROW, VOCABULARY

DOCUMENTS, MANY = 100_000, 10_000_000

_batches: Iterator[Any]  # Each packer has a process of its own, and this is its state.


def count_tokens(name: str, files: list[str]) -> list[int]:
    """Return how often each token comes in an epoch, padding first."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    warnings.simplefilter("ignore")
    rows = np.concatenate([np.array(batch["ids"]) for batch in PACKERS[name](files)])
    assert rows.shape[1:] == (ROW,)
    return np.bincount(rows.ravel(), minlength=VOCABULARY).tolist()


def start(name: str | None, files: list[str]) -> None:
    global _batches
    epoch: Any = PACKERS[name](files) if name else None
    if name and name.startswith("tf.data"):  # It can stall for seconds as an iterator ends.
        epoch = epoch.repeat()
    _batches = itertools.chain.from_iterable(itertools.repeat(epoch) if name else [])


def rate(seconds: float) -> float:
    """Return the rows a second of the steady state."""

    def take(seconds: float) -> float:
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            # Rows are packed many batches at a time, so count in long rounds.
            count += sum(len(speed.as_numpy(b["ids"])) for b in itertools.islice(_batches, 16))
        return count / (time.perf_counter() - began)

    take(0.2)  # This uses up what was prefetched while the others ran.
    return round(take(seconds))


def packers(runs: int, seconds: float) -> dict[str, Any]:
    sample = packing.prepare(measure.DATA / "documents-sample", 4000)
    files = packing.prepare(measure.DATA / "documents", DOCUMENTS)
    results, expected = {}, None
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in PACKERS}
        for name, process in processes.items():
            padding, *tokens = process.submit(count_tokens, name, sample).result()
            if tokens != (expected := expected or tokens):
                raise AssertionError(f"{name} gives other tokens")
            results[name] = {"runs": [], "padding": round(padding / (padding + sum(tokens)), 5)}
            process.submit(start, name, files).result()
            process.submit(rate, seconds / 3).result()
        for _ in range(runs):
            measure.warm(files)
            for name, process in processes.items():
                measure.settle()
                results[name]["runs"].append(process.submit(rate, seconds).result())
        for name, process in processes.items():
            process.submit(start, None, []).result()
            print(f"{name:42} {statistics.median(results[name]['runs']):10,.0f} rows/s")
    return results


def bucket_padding() -> float:
    """Return the share of padding when the documents are batched by length, and never cut."""
    import torchrec_io as tio

    lengths = packing.lognormal_lengths(DOCUMENTS)
    buckets = tio.BucketSampler(lengths, max_tokens=max(BATCH * ROW, int(lengths.max())))
    padded = sum(len(batch) * int(lengths[batch].max()) for batch in buckets)
    return round(1 - int(lengths.sum()) / padded, 5)


def samplers(runs: int, seconds: float) -> dict[str, list[int]]:
    """Return the records a second of the tokens workload, in the Loader's order and a sampler's."""
    import torch

    import torchrec_io as tio

    workload = workloads.WORKLOADS["tokens"]
    files = workloads.prepare("tokens", measure.DATA, speed.MEGABYTES)
    dataset = tio.TFRecordDataset(files, workloads.specs(workload))
    weighted = torch.utils.data.WeightedRandomSampler(torch.rand(len(dataset)), len(dataset))
    orders = {"shuffle=True": {"shuffle": True}, "WeightedRandomSampler": {"sampler": weighted}}
    loaders = [
        tio.Loader(dataset, workload.batch_size, threads=CORES, **order)
        for order in orders.values()
    ]
    rounds = [[round(speed.rate(each, seconds, 0)) for each in loaders] for _ in range(runs + 1)]
    return dict(zip(orders, map(list, zip(*rounds[1:], strict=True)), strict=True))


def write_many(folder: str) -> None:
    """Write ten shards of short documents, and their lengths. Opening reads no document."""
    import torchrec_io as tio

    first = Path(folder, "part-0")
    with tio.TFRecordWriter(first, packing.features()) as writer:
        for length in packing.lognormal_lengths(10_000) // 32:
            writer.write({"ids": np.ones(length, np.int64)})
    shard = first.read_bytes() * (MANY // 10 // 10_000)
    for number in range(10):
        Path(folder, f"part-{number}").write_bytes(shard)
    tio.build_index(folder, lengths=["ids"])


def opening(folder: str, split: bool) -> dict[str, Any]:
    """Return what opening `Packed` costs, and the private memory of the largest of two workers."""
    import torchrec_io as tio

    multiprocessing.set_start_method("fork", force=True)
    make = tio.Packed  # Imports torch, which is not what is measured.
    bare, began = measure.megabytes("VmRSS"), time.perf_counter()
    rows = make(tio.TFRecordDataset(folder, packing.features()), ROW, split=split)
    seconds, peak = time.perf_counter() - began, measure.megabytes("VmHWM") - bare
    batches = iter(tio.Loader(rows, BATCH, shuffle=True, num_workers=CORES))
    for _ in itertools.islice(batches, 200):
        pass
    worker = max(measure.workers_megabytes())
    return {"seconds": round(seconds, 2), "peak_mb": round(peak), "worker_mb": round(worker)}


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "sequences.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    results: dict[str, Any] = {"packers": packers(args.runs, args.seconds)}
    others = {"bucket_padding": bucket_padding(), "samplers": samplers(args.runs, args.seconds)}
    with tempfile.TemporaryDirectory(dir=measure.DATA) as folder:
        in_new_process(write_many, folder)
        splits = {"split=True": True, "split=False": False}
        others["opening"] = {k: in_new_process(opening, folder, v) for k, v in splits.items()}
    print(others)
    measure.save(args.output, results | others)


if __name__ == "__main__":
    main()
