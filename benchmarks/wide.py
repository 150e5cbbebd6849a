"""What mixing, filtering and transforming cost on wide records: `python -m benchmarks.wide`."""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

import torchrec_io as tio

from . import measure
from .contenders import CORES

BATCH, SHARD_RECORDS = 512, 10 * 512
FEATURES = {f"fixed_{n}": tio.Fixed("int64") for n in range(200)}
FEATURES |= {f"ragged_{n}": tio.VarLen("int64") for n in range(100)}


def prepare(folder: Path) -> list[str]:
    """Write two shards unless they exist. A `VarLen` has 0 to 3 values."""
    if not list(folder.glob("data-*")):
        rng = np.random.default_rng(0)
        with tio.TFRecordWriter(folder / "data", FEATURES, shard_size=SHARD_RECORDS) as writer:
            for _ in range(2 * SHARD_RECORDS):
                values, counts = rng.integers(10**7, size=(300, 3)), rng.integers(4, size=100)
                rows = [*values[:200, 0], *map(lambda v, n: v[:n], values[200:], counts)]
                writer.write(dict(zip(FEATURES, rows, strict=True)))
    return sorted(map(str, folder.glob("data-*")))


def loaders(files: list[str], threads: int) -> dict[str, tio.Loader]:
    def load(data: Any, **options: Any) -> tio.Loader:
        return tio.Loader(data, BATCH, threads=threads, **options)

    halves = [tio.TFRecordDataset(file, FEATURES) for file in files]
    streams = [tio.TFRecordStream(file, FEATURES, shuffle=True) for file in files]
    filtered = tio.TFRecordStream(files, FEATURES, shuffle=True, filter=lambda s: s["fixed_0"] >= 0)
    transformed = tio.TFRecordDataset(files, FEATURES, transform=lambda s: s | {"x": s["fixed_0"]})
    collate = tio.Collate(features=FEATURES)
    return {
        "plain": load(tio.TFRecordDataset(files, FEATURES), shuffle=True),
        "Mixture of datasets": load(tio.Mixture(halves, [1, 1])),
        "Mixture of streams": load(tio.Mixture(streams, [1, 1])),
        "ConcatDataset": load(ConcatDataset(halves), shuffle=True, collate_fn=collate),
        "a filter that reads one feature": load(filtered),
        "a transform that adds one feature": load(transformed, shuffle=True),
    }


def totals(loader: tio.Loader) -> list[int]:
    """Return each feature's sum over an epoch, which does not depend on the order."""

    def total(value: Any) -> int:
        return int((value.values if isinstance(value, tio.Ragged) else value).sum())

    return np.sum([[total(batch[name]) for name in FEATURES] for batch in loader], 0).tolist()


def microseconds(loader: tio.Loader) -> float:
    """Return the CPU time of all threads, for each record of an epoch."""
    start = time.process_time()
    count = sum(len(batch["fixed_0"]) for batch in loader)
    return round((time.process_time() - start) / count * 1e6, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "wide.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    ways = loaders(prepare(measure.DATA / "wide"), args.threads)
    expected = totals(ways["plain"])
    for name, loader in ways.items():
        if totals(loader) != expected:
            raise AssertionError(f"{name} reads other values")
    rounds = [list(map(microseconds, ways.values())) for _ in range(args.runs)]
    results = dict(zip(ways, zip(*rounds, strict=True), strict=True))
    for name, runs in results.items():
        print(f"{name:34} {statistics.median(runs):7.1f} µs a record")
    measure.save(args.output, {"microseconds": results})


if __name__ == "__main__":
    main()
