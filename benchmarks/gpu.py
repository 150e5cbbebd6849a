"""Gigabytes a second into a GPU, four ways: `python -m benchmarks.gpu`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchrec_io as tio

from . import measure, workloads
from .speed import MEGABYTES


def ways(name: str, device: torch.device) -> dict[str, Callable[[], Iterable[Any]]]:
    workload, pin = workloads.WORKLOADS[name], device.type == "cuda"
    files = workloads.prepare(name, measure.DATA, MEGABYTES)
    dataset, size = tio.TFRecordDataset(files, workloads.specs(workload)), workload.batch_size
    stock = {"batch_size": size, "shuffle": True, "num_workers": 2, "persistent_workers": True}
    pinning = DataLoader(dataset, pin_memory=pin, **stock)
    collating = DataLoader(dataset, collate_fn=tio.Collate(device), **stock)
    loader = tio.Loader(dataset, size, shuffle=True, device=device)
    batch_bytes = sum(tensor.nbytes for tensor in dataset[:size].values())
    buffer = torch.zeros(batch_bytes, dtype=torch.uint8, pin_memory=pin)

    def move(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}

    return {
        "a bare pinned copy": lambda: (move({"all": buffer}) for _ in range(len(loader))),
        "pin_memory=True and .to(non_blocking=True)": lambda: map(move, pinning),
        "Collate(device)": lambda: collating,
        "Loader(device)": lambda: loader,
    }


def rate(batches: Callable[[], Iterable[Any]], device: torch.device) -> float:
    start = time.perf_counter()
    size = sum(tensor.nbytes for batch in batches() for tensor in batch.values())
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return size / (time.perf_counter() - start) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help='"meta" is a dry run')
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.PLAIN, default=list(workloads.PLAIN)
    )
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "gpu.json")
    args, results = parser.parse_args(), {}
    if args.device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    for name in args.workloads:
        contenders = ways(name, args.device)
        rounds = [
            {way: rate(each, args.device) for way, each in contenders.items()} for _ in range(6)
        ]
        results[name] = {
            way: round(statistics.median(r[way] for r in rounds[1:]), 2) for way in contenders
        }
        print(name, results[name], flush=True)
    if args.device.type == "cuda":
        measure.save(args.output, {"gpu": torch.cuda.get_device_name(args.device), **results})


if __name__ == "__main__":
    main()
