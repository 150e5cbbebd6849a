"""How costs grow with the data, the storage and time: `python -m benchmarks.scale`."""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import torchrec_io as tio
from torchrec_io import codec
from torchrec_io.features import wire

from . import measure, workloads
from .speed import MEGABYTES

LABEL = {"label": tio.Fixed("int64")}


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), round(time.perf_counter() - start, 3)


def write_labels(folder: Path, records: int, shards: int) -> list[str]:
    """Write the smallest useful records, with one label for each shard."""
    for shard in range(shards):
        payload = wire.example({"label": LABEL["label"]._encode(shard, {})}, {})
        (folder / f"part-{shard:05d}").write_bytes(
            codec.active().framed(payload) * (records // shards)
        )
    return sorted(map(str, folder.iterdir()))


def size(folder: Path, records: int, shards: int) -> dict[str, Any]:
    measure.warm(write_labels(folder, records, shards))
    _, index = timed(lambda: tio.build_index(folder))
    return {
        "records": records,
        "shards": shards,
        "index_s": index,
        **in_new_process(opening, folder),
    }


def opening(folder: Path) -> dict[str, Any]:
    make = tio.TFRecordDataset  # Imports torch, which is not what is timed.
    dataset, opened = timed(lambda: make(folder, LABEL))
    _, first = timed(lambda: next(iter(tio.Loader(dataset, 256, shuffle=True))))
    batches = iter(tio.Loader(dataset, 256, shuffle=True, num_workers=4))
    for _ in islice(batches, 1000):
        pass
    private = round(max(measure.workers_megabytes()))
    return {"open_s": opened, "first_batch_s": first, "worker_private_mb": private}


def indexing(folder: Path) -> dict[str, Any]:
    files, rates = workloads.prepare("clicks", measure.DATA, MEGABYTES), []
    measure.warm(files)
    for run in range(5):
        _, seconds = timed(lambda: tio.build_index(files, directory=folder / str(run)))  # noqa: B023
        rates.append(sum(map(os.path.getsize, files)) / seconds / 1e9)
    return {"clicks_gb_per_s": round(statistics.median(rates), 1)}


def epochs(folder: Path) -> dict[str, Any]:
    """Megabytes after each of 20 epochs: this process's, and its workers' private memory."""
    from torch.utils.data import DataLoader

    files = workloads.prepare("raw images", measure.DATA, MEGABYTES)
    features = workloads.specs(workloads.WORKLOADS["raw images"])
    stream = tio.TFRecordStream(files, features, shuffle=True, batch_size=256)
    loaders = {
        "Loader": tio.Loader(tio.TFRecordDataset(files, features), 256, shuffle=True),
        "DataLoader, stream, 2 workers": DataLoader(
            stream, None, num_workers=2, persistent_workers=True
        ),
    }
    results: dict[str, list[int]] = {name: [] for name in loaders}
    for name, loader in loaders.items():
        for _ in range(20):
            for _ in loader:
                pass
            workers = sum(measure.workers_megabytes())
            results[name].append(round(measure.own_megabytes() + workers))
    return results


def mixing(folder: Path) -> dict[str, Any]:
    """Classes in a batch of 256, from 1,000 shards of one class each."""
    results = {}
    for each in (10, 100, 1300):
        files = write_labels(folder, 1000 * each, 1000)
        sources = {
            "stream": tio.TFRecordStream(files, LABEL, shuffle=True, batch_size=256),
            "interleave=256": tio.TFRecordStream(
                files, LABEL, shuffle=True, batch_size=256, interleave=256
            ),
            "dataset": islice(
                tio.Loader(tio.TFRecordDataset(files, LABEL), 256, shuffle=True), 200
            ),
        }
        for name, batches in sources.items():
            classes = [
                len(batch["label"].unique()) for batch in batches if len(batch["label"]) == 256
            ]
            results[f"{each} records a shard, {name}"] = round(statistics.mean(classes))
    return results


def remote(folder: Path) -> dict[str, Any]:
    """A shuffled batch of 64 from a loopback HTTP server that takes 20 ms over each request."""
    from tests.storage.servers import serve

    files = workloads.prepare("spectrograms", measure.DATA, MEGABYTES)
    with serve(Path(files[0]).parent) as server:
        server.latency = 0.02
        urls = [f"{server.url}/{Path(file).name}" for file in files]
        seconds = in_new_process(remote_batches, urls)
    return {"batch_ms": round(seconds * 1000), "round_trips": round(seconds / 0.02, 1)}


def remote_batches(urls: list[str]) -> float:
    import torch

    dataset = tio.TFRecordDataset(urls, workloads.specs(workloads.WORKLOADS["spectrograms"]))
    batches = torch.randperm(len(dataset)).split(64)[:21]
    return statistics.median(timed(lambda: dataset[batch])[1] for batch in batches)  # noqa: B023


def remote_shards(folder: Path) -> dict[str, Any]:
    """Seconds to open 100 indexed shards at 20 ms a request, and to stream them from the start."""
    from tests.storage.servers import serve

    tio.build_index(files := write_labels(folder, 10_000, 100))
    with serve(folder) as server:
        server.latency = 0.02
        return in_new_process(open_remote, [f"{server.url}/{Path(file).name}" for file in files])


def open_remote(urls: list[str]) -> dict[str, float]:
    def stream() -> int:
        return sum(len(b["label"]) for b in tio.Loader(tio.TFRecordStream(urls, LABEL), 100))

    assert tio.Loader and tio.TFRecordStream(urls[0], LABEL)  # So that no import is timed.
    dataset, open_s = timed(lambda: tio.TFRecordDataset(urls, LABEL))
    count, stream_s = timed(stream)
    assert len(dataset) == count == 10_000
    return {"open_s": open_s, "stream_s": stream_s}


def start_process() -> None:
    multiprocessing.set_start_method("fork", force=True)  # For its DataLoaders.
    warnings.filterwarnings("ignore", "This DataLoader will create")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_process) as pool:
        return pool.submit(function, *arguments).result()


CASES: dict[str, tuple[Any, ...]] = {
    "1 million": (size, 10**6, 10),
    "10 million": (size, 10**7, 10),
    "100 million": (size, 10**8, 100),
    "10,000 shards": (size, 10**7, 10_000),
    "indexing": (indexing,),
    "epochs": (epochs,),
    "mixing": (mixing,),
    "remote": (remote,),
    "remote shards": (remote_shards,),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "scale.json")
    args, results = parser.parse_args(), {}
    measure.DATA.mkdir(exist_ok=True)
    for name in args.cases:
        scratch = Path(tempfile.mkdtemp(dir=measure.DATA))
        try:
            (scratch / "data").mkdir()
            os.environ["TORCHREC_IO_CACHE"] = str(scratch / "cache")
            function, *arguments = CASES[name]
            results[name] = in_new_process(function, scratch / "data", *arguments)
        finally:
            shutil.rmtree(scratch)
        print(name, results[name], flush=True)
    measure.save(args.output, results)


if __name__ == "__main__":
    main()
