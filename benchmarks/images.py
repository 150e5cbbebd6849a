"""Images a second on ImageNet's recipes, beside the peers: `python -m benchmarks.images`."""

import argparse
import itertools
import multiprocessing
import os
import shutil
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from . import imagenet, measure
from .contenders import CORES
from .imagenet import AREA, BATCH, FRACTION, PIPELINES, RATIO, SIZE, SIZES
from .speed import as_numpy

RECIPES = {"training": True, "evaluation": False}
PROFILED = "Loader, shuffled"
PARTS = ("libjpeg", "our C", "libc", "kernel")

_batches: imagenet.Batches  # Each pipeline has a process of its own, and this is its state.


def start(name: str, files: list[str], training: bool) -> int:
    global _batches
    os.environ.update(TORCHREC_IO_ENGINE=PIPELINES[name].engine, TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    _batches = PIPELINES[name].make(files, training)
    return os.getpid()


def stop() -> None:
    global _batches
    _batches = iter(())


def check(training: bool) -> float:
    """Check that each image of ramps is a box that the recipe allows. Return their mean area."""
    places, areas, flips = (np.arange(SIZE) + 0.5) / SIZE, [], []
    for images, labels in itertools.islice(_batches, 6):
        images, labels = as_numpy(images), as_numpy(labels).ravel().tolist()
        assert (images.dtype, images.shape) == (np.uint8, (BATCH, SIZE, SIZE, 3))
        for image, label in zip(images, labels, strict=True):
            across, left = np.polyfit(places, image[..., 0].mean(0) / 255, 1)
            down, top = np.polyfit(places, image[..., 1].mean(1) / 255, 1)
            x, y = np.meshgrid(255 * (left + across * places), 255 * (top + down * places))
            assert abs(image - np.dstack([x, y, np.full_like(x, label % 256)])).mean() < 2

            width, height = SIZES[label % len(SIZES)]
            area, ratio = abs(across) * down, abs(across) * width / (down * height)
            if training:
                assert 0.9 * AREA[0] < area < 1.03 and 0.95 * RATIO[0] < ratio < 1.05 * RATIO[1]
            else:
                box = FRACTION * min(width, height) / np.array([width, height])
                assert np.allclose([left, top, across, down], [*(1 - box) / 2, *box], atol=0.015)
            areas.append(area)
            flips.append(across < 0)
    assert abs(np.mean(flips) - (0.5 if training else 0)) < 0.12
    return float(np.mean(areas))


def rate(seconds: float) -> float:
    return steady_rate(_batches, seconds)


def steady_rate(batches: imagenet.Batches, seconds: float) -> float:
    """Time at least `seconds` of the steady state."""

    def take(seconds: float) -> float:
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < seconds:
            # Batches that are made side by side arrive together, so count whole rounds.
            for images, *_ in itertools.islice(batches, CORES):
                count += len(as_numpy(images))
        return count / (time.perf_counter() - began)

    take(0.2)  # This uses up what was prefetched while the others ran.
    return take(seconds)


def run(
    recipe: str, processes: dict[str, ProcessPoolExecutor], files: list[str], args: Any
) -> dict[str, Any]:
    ramps = imagenet.prepare(measure.DATA / "ramps", imagenet.ramps, 6 * BATCH)
    training, results, pids = RECIPES[recipe], {}, {}
    for name, process in processes.items():
        process.submit(start, name, ramps, training).result()
        area = process.submit(check, training).result()
        results[name] = {"runs": [], "mean_area": round(area, 2)}
        pids[name] = process.submit(start, name, files, training).result()
        process.submit(rate, args.seconds / 3).result()
    for _ in range(args.runs):
        measure.warm(files)
        for name, process in processes.items():
            measure.settle()
            results[name]["runs"].append(round(process.submit(rate, args.seconds).result(), 1))
    if training and PROFILED in processes and shutil.which("perf"):
        measure.settle()
        running = processes[PROFILED].submit(rate, 5)
        results[PROFILED]["profile"] = measure.cpu_shares([pids[PROFILED]], 5, PARTS)
        running.result()
    for name, process in processes.items():
        process.submit(stop).result()
        median = statistics.median(results[name]["runs"])
        print(f"{recipe:11} {name:32} {median:8,.0f}/s", results[name].get("profile", ""))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--contenders", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.2, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "images.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    count = 64 * BATCH
    files = imagenet.prepare(measure.DATA / "photographs", imagenet.photographs, count)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in args.contenders
        }
        results = {recipe: run(recipe, processes, files, args) for recipe in args.recipes}
    kilobytes = round(sum(map(os.path.getsize, files)) / count / 1000)
    measure.save(args.output, {"record_kb": kilobytes, "recipes": results})


if __name__ == "__main__":
    main()
