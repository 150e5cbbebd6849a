"""Into a GPU, four ways, and with 1 to 16 threads: `python -m benchmarks.gpu`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchrec_io as tio

from . import imagenet, measure, workloads
from .speed import MEGABYTES

THREADS = (1, 2, 4, 8, 16)
WORKERS = 8
IMAGENET, GZIP = "ImageNet training", "GZIP"
NAMES = [*workloads.PLAIN, GZIP, IMAGENET]

Ways = dict[str, Callable[[], Iterable[Any]]]


def open_data(name: str) -> tuple[Any, int]:
    """Return a workload's dataset, and its batch size."""
    if name == IMAGENET:
        count = 64 * imagenet.BATCH
        files = imagenet.prepare(measure.DATA / "photographs", imagenet.photographs, count)
        image = tio.Image(size=imagenet.SIZE, crop=tio.Crop.random(flip=True))
        features = {"image": image, "label": tio.Fixed("int64")}
        return tio.TFRecordDataset(files * 2, features), imagenet.BATCH
    workload, files = workloads.WORKLOADS[name], workloads.prepare(name, measure.DATA, MEGABYTES)
    if name == GZIP:
        stream = tio.TFRecordStream(files * 4, workloads.specs(workload), shuffle=True)
        return stream, workload.batch_size
    # Listed four times, so that starting an epoch does not outweigh it.
    return tio.TFRecordDataset(files * 4, workloads.specs(workload)), workload.batch_size


def ways(data: Any, size: int, device: torch.device) -> Ways:
    def loader(**options: Any) -> Callable[[], Iterable[Any]]:
        shuffle = isinstance(data, tio.TFRecordDataset)
        made = tio.Loader(data, size, shuffle=shuffle, device=device, **options)
        return lambda: made

    by_threads = {f"Loader, {threads} threads": loader(threads=threads) for threads in THREADS}
    if isinstance(data, tio.TFRecordStream):
        return by_threads
    pin = device.type == "cuda"
    stock = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True}
    pinning = DataLoader(data, size, pin_memory=pin, **stock)
    collating = DataLoader(data, size, collate_fn=tio.Collate(device), **stock)
    batch_bytes = sum(tensor.nbytes for tensor in data[:size].values())
    buffer = torch.zeros(batch_bytes, dtype=torch.uint8, pin_memory=pin)

    def move(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}

    return {
        "a bare pinned copy": lambda: (move({"all": buffer}) for _ in range(len(pinning))),
        "pin_memory=True and .to()": lambda: map(move, pinning),
        "Collate(device)": lambda: collating,
        **by_threads,
    }


def run(batches: Iterable[Any], device: torch.device, seconds: float) -> tuple[float, float]:
    """Return batches a second, and the milliseconds of CPU that each costs the loop's thread."""
    batches = iter(batches)
    next(batches)
    count, start, cpu = 0, time.perf_counter(), time.thread_time()
    for _ in batches:
        count += 1
        if time.perf_counter() - start > seconds:
            break
    cpu = time.thread_time() - cpu
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return count / (time.perf_counter() - start), 1000 * cpu / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help='"meta" is a dry run')
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="the most time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "gpu.json")
    args, results = parser.parse_args(), {}
    if args.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    for name in args.workloads:
        data, size = open_data(name)
        first = next(iter(tio.Loader(data, size)))
        results[name] = {"record_bytes": sum(t.nbytes for t in first.values()) // size, "ways": {}}
        contenders = ways(data, size, args.device)
        rounds = []
        for epoch in range(1 + args.runs):  # The first only warms up.
            rounds.append({})
            for way, make in contenders.items():
                if isinstance(batches := make(), tio.Loader):
                    batches.set_epoch(epoch)
                time.sleep(0.15)  # The one before prefetches after its run.
                rounds[-1][way] = run(batches, args.device, args.seconds)
        for way in contenders:
            rates, costs = zip(*(each[way] for each in rounds[1:]), strict=True)
            found = {"runs": [round(rate * size) for rate in rates]}
            found["loop_ms"] = round(statistics.median(costs), 3)
            results[name]["ways"][way] = found
            print(f"{name:18} {way:26} {found}", flush=True)
    if args.device.type == "cuda":
        card = torch.cuda.get_device_name(args.device)
        measure.save(args.output, {"gpu": card, "workloads": results})


if __name__ == "__main__":
    main()
