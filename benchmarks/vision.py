"""Images a second for detection and multi-crop, beside the peers: `python -m benchmarks.vision`."""

import argparse
import itertools
import multiprocessing
import os
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import imagenet, measure
from .contenders import CORES
from .imagenet import RATIO, SIZES
from .images import steady_rate
from .speed import as_numpy
from .vision_recipes import (
    BATCH,
    DETECTION,
    JITTER,
    PIPELINES,
    SCENE_SIZES,
    SIDES,
    SIZE,
    VIEWS,
    objects,
)

RAMPS = 128

_batches: imagenet.Batches  # Each pipeline has a process of its own, and this is its state.


def prepare(workload: str) -> tuple[list[str], list[str]]:
    """Return the shards of ramps to check on, and of photographs to time on."""
    if workload != DETECTION:  # ImageNet's own files.
        ramps = imagenet.prepare(measure.DATA / "ramps", imagenet.ramps, 6 * imagenet.BATCH)
        return ramps, imagenet.prepare(measure.DATA / "photographs", imagenet.photographs, 4096)
    ramps = partial(imagenet.ramps, sizes=SCENE_SIZES)
    photographs = partial(imagenet.photographs, sizes=SCENE_SIZES)
    return (
        imagenet.prepare(measure.DATA / "scene-ramps", ramps, RAMPS, objects),
        imagenet.prepare(measure.DATA / "scenes", photographs, 2048, objects),
    )


def start(name: str, files: list[str], workload: str) -> None:
    global _batches
    os.environ.update(TORCHREC_IO_ENGINE="native", TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    _batches = PIPELINES[name](files, workload)


def stop() -> None:
    global _batches
    _batches = iter(())


def region(image: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the corner and the signed sides, in (x, y), of the part of a ramp that is shown."""
    lines = image[..., 0].mean(0), image[..., 1].mean(1)
    places = [(np.arange(len(line)) + 0.5) / len(line) for line in lines]
    fits = [np.polyfit(place, line, 1) for place, line in zip(places, lines, strict=True)]
    red, green = map(np.polyval, fits, places)
    expected = red, green[:, None], float(label % 256)
    assert np.mean([abs(image[..., c] - expected[c]).mean() for c in range(3)]) < 2
    sides, corner = np.transpose(fits) / 255
    return corner, sides


def check_jitter(image: np.ndarray, boxes: np.ndarray, classes: np.ndarray) -> tuple[float, bool]:
    """Check one sample of detection. Return its factor, and whether it is flipped."""
    assert (image.dtype, image.shape) == (np.uint8, (SIZE, SIZE, 3))
    number = int(classes[0])
    whole = np.array(SCENE_SIZES[number % len(SCENE_SIZES)])
    shown = np.array([image.any((axis, 2)).nonzero()[0][-1] + 1 for axis in (0, 1)])
    corner, sides = region(image[: shown[1], : shown[0]], number)
    scaled = shown / abs(sides)
    factors = scaled / (whole * SIZE / whole.max())
    assert np.isclose(*factors, rtol=0.03) and 0.97 * JITTER[0] < factors[0] < 1.03 * JITTER[1]
    assert np.allclose(shown, np.minimum(scaled, SIZE), rtol=0.02)
    stored = np.transpose([objects(number)[side] for side in SIDES]).reshape(-1, 2, 2)
    expected = np.sort((stored - corner) / sides, axis=1).clip(0, 1) * shown
    # A ramp has 256 levels, so it tells a place only to within a part of the image's side.
    assert (abs(boxes.reshape(-1, 2, 2) - expected) < 1 + scaled / 100).all()
    return factors[0], sides[0] < 0


def check_views(*sample: np.ndarray) -> tuple[float, float]:
    """Check one sample of multi-crop. Return its views' mean area, and the share flipped."""
    label, boxes = sample[-1].item(), []
    width, height = SIZES[label % len(SIZES)]
    for view, (size, (least, most)) in zip(sample[:-1], VIEWS, strict=True):
        assert (view.dtype, view.shape) == (np.uint8, (size, size, 3))
        across, down = region(view, label)[1]
        area, ratio = abs(across) * down, abs(across) * width / (down * height)
        # Where ten attempts find no box, TensorFlow takes the whole image.
        is_whole = most == 1 and area > 0.97
        assert is_whole or 0.9 * least < area < 1.05 * most
        assert is_whole or 0.95 * RATIO[0] < ratio < 1.05 * RATIO[1]
        boxes.append((area, across < 0))
    assert len(set(boxes)) > len(boxes) / 2, "the views draw separately"
    return tuple(np.mean(boxes, axis=0))


def check(workload: str) -> float:
    """Check that samples of ramps follow the recipe. Return their mean factor or area."""
    check_sample, found = check_jitter if workload == DETECTION else check_views, []
    for batch in itertools.islice(_batches, RAMPS // BATCH[workload]):
        found += map(check_sample, *map(as_numpy, batch))
    scale, flips = np.mean(found, axis=0)
    assert len(found) == RAMPS and abs(flips - 0.5) < 0.2
    assert workload != DETECTION or abs(scale - np.mean(JITTER)) < 0.22
    return float(scale)


def rate(seconds: float) -> float:
    return steady_rate(_batches, seconds)


def run(workload: str, processes: dict[str, ProcessPoolExecutor], args: Any) -> dict[str, Any]:
    (ramps, files), results = prepare(workload), {}
    for name, process in processes.items():
        process.submit(start, name, ramps, workload).result()
        scale = process.submit(check, workload).result()
        results[name] = {"runs": [], "mean_scale": round(scale, 2)}
        process.submit(start, name, files, workload).result()
        process.submit(rate, args.seconds / 3).result()
    for _ in range(args.runs):
        measure.warm(files)
        for name, process in processes.items():
            measure.settle()
            results[name]["runs"].append(round(process.submit(rate, args.seconds).result(), 1))
    for name, process in processes.items():
        process.submit(stop).result()
        print(f"{workload:11} {name:26} {statistics.median(results[name]['runs']):8,.0f}/s")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BATCH, default=list(BATCH))
    parser.add_argument("--contenders", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "vision.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in args.contenders
        }
        results = {workload: run(workload, processes, args) for workload in args.workloads}
    measure.save(args.output, {"workloads": results})


if __name__ == "__main__":
    main()
