"""Robot episodes as perfectly shuffled steps, beside tf.data: `python -m benchmarks.robots`."""

import argparse
import importlib
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from . import episodes, measure
from .contenders import CORES
from .episodes import ACTION, BATCH, CAMERAS, HISTORY, SIZES
from .images import PARTS

OURS, PREPARED = "Loader", "Loader, with prepare"
LARGE_BUFFER, SMALL_BUFFER = "tf.data, buffer of 50,000", "tf.data, buffer of 1,000"
ANTIALIASED = "tf.data with antialiasing, buffer of 1,000"
CONTENDERS: dict[str, Callable[..., Iterator[dict[str, Any]]]] = {
    OURS: episodes.loader,
    PREPARED: partial(episodes.loader, prepare=episodes.normalise),
    "DataLoader, 2 workers": episodes.dataloader,
    LARGE_BUFFER: partial(episodes.tf_data, buffer=50_000),
    SMALL_BUFFER: partial(episodes.tf_data, buffer=1_000),
    ANTIALIASED: partial(episodes.tf_data, buffer=1_000, antialias=True),
}
_READY_MADE = 6  # More batches than any contender makes ahead, while the others are timed.

_process: dict[str, Any] = {}  # What a contender's process keeps between calls.


def process(base: str) -> ProcessPoolExecutor:
    """Return a new process that has imported the library that memory is counted above."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (base,))


def _start(base: str) -> None:
    os.environ.update(TORCHREC_IO_ENGINE="native", TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    importlib.import_module(base)
    _process["bare"] = measure.megabytes("VmRSS")


def once(function: Callable[..., Any], *arguments: Any) -> Any:
    with process("torch") as pool:
        return pool.submit(function, *arguments).result()


def summary(name: str, files: list[str]) -> dict[str, Any]:
    """Return the first steps, which cross into a second episode, with thumbnails for frames."""
    found: dict[str, list[Any]] = {}
    for batch in islice(CONTENDERS[name](files, False), 5):
        for key in (ACTION, "valid", *SIZES):
            array = np.asarray(batch[key])
            if key in SIZES:
                array = array if array.shape[2] == 3 else np.moveaxis(array, -1, 2)
                if (array.dtype, array.shape[1:]) != ("uint8", (2, 3, SIZES[key], SIZES[key])):
                    raise TypeError(f"{name} gives {array.dtype} {array.shape} for {key}")
                array = array.reshape(BATCH, 2, 3, 4, SIZES[key] // 4, 4, -1).mean((4, 6))
            found.setdefault(key, []).append(array)
    return {key: np.concatenate(parts) for key, parts in found.items()}


def check(name: str, found: dict[str, Any], expected: dict[str, Any]) -> None:
    actions = (expected[ACTION] / 2.33).clip(-1, 1) if name == PREPARED else expected[ACTION]
    # Decoders and filters round differently. Another frame would be off by tens.
    if not (
        np.allclose(found[ACTION], actions, rtol=1e-6, atol=0)
        and np.array_equal(found["valid"], expected["valid"])
        and all(np.allclose(found[key], expected[key], atol=3) for key in SIZES)
    ):
        raise AssertionError(f"{name} reads other values than {ANTIALIASED}")


def open_shuffled(name: str, files: list[str]) -> None:
    _process["batches"] = CONTENDERS[name](files, True)
    next(_process["batches"])


def rate(seconds: float) -> float:
    for _ in islice(_process["batches"], _READY_MADE):
        pass
    count, start = 0, time.perf_counter()
    # Threads finish their batches in pairs, so a run is a whole number of those.
    while time.perf_counter() - start < seconds:
        count += sum(len(batch["valid"]) for batch in islice(_process["batches"], CORES))
    return round(count / (time.perf_counter() - start), 1)


def close() -> None:
    _process.pop("batches", None)


def peak() -> int:
    return round(measure.megabytes("VmHWM") - _process["bare"] + sum(measure.workers_megabytes()))


def rates(files: list[str], runs: int, seconds: float) -> dict[str, Any]:
    results: dict[str, Any] = {name: {"runs": []} for name in CONTENDERS}
    with ExitStack() as stack:
        pools, ask = {}, {}
        for name in CONTENDERS:
            pool = stack.enter_context(process("tensorflow" if "tf.data" in name else "torch"))
            stack.callback(pool.submit, close)
            pools[name] = pool
            ask[name] = lambda *call, pool=pool: pool.submit(*call).result()
        expected = ask[ANTIALIASED](summary, ANTIALIASED, files)
        for name in CONTENDERS:
            check(name, ask[name](summary, name, files), expected)
            ask[name](open_shuffled, name, files)
        for _ in range(runs):
            for name in CONTENDERS:
                measure.settle()
                results[name]["runs"].append(ask[name](rate, seconds))
        if shutil.which("perf"):
            pid, running = ask[OURS](os.getpid), pools[OURS].submit(rate, 5)
            results[OURS]["profile"] = measure.cpu_shares([pid], 5, PARTS)
            running.result()
        results[LARGE_BUFFER]["peak_mb"] = ask[LARGE_BUFFER](peak)
    for name, result in results.items():
        print(f"{name:45} {statistics.median(result['runs']):8,.0f} steps/s", flush=True)
    return results


def opening(files: list[str], sizes: dict[str, int]) -> dict[str, Any]:
    """With the step index built, time the first batch, and find the peak memory of a hundred."""
    start = time.perf_counter()
    batches = episodes.loader(files, True, sizes=sizes)
    next(batches)
    first = round(time.perf_counter() - start, 3)
    for _ in islice(batches, 99):
        pass
    return {"first_batch_s": first, "peak_mb": peak()}


def indexing(files: list[str]) -> dict[str, Any]:
    import torchrec_io as tio

    shutil.rmtree(Path(files[0]).parent / ".torchrec_io", ignore_errors=True)
    measure.warm(files)
    start = time.perf_counter()
    indexes = tio.build_index(files, steps=True)
    seconds, size = time.perf_counter() - start, sum(map(os.path.getsize, files))
    steps = tio.Steps(tio.TFRecordDataset(files, {ACTION: tio.VarLen("float32", (7,))}))
    return {
        "steps": len(steps),
        "data_mb": round(size / 1e6),
        "index_percent": round(100 * sum(map(os.path.getsize, indexes)) / size, 3),
        "index_mb_per_s": round(size / 1e6 / seconds),
    }


def bytes_read(files: list[str]) -> float:
    """Return all that the process reads for shuffled batches, over the frames that they hold."""
    import torchrec_io as tio

    def so_far() -> int:
        return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])

    steps = episodes.steps(files)
    batches = np.random.default_rng(0).permutation(len(steps))[: 11 * BATCH].reshape(11, -1)
    steps[batches[0]]  # The first batch also imports modules.
    before = so_far()
    for indices in batches[1:]:
        steps[indices]
    read = so_far() - before
    encoded = tio.TFRecordDataset(files, dict.fromkeys(SIZES, tio.VarLen(bytes)))
    held = tio.Steps(encoded, dict.fromkeys(SIZES, HISTORY))[batches[1:].ravel()]
    return round(read / sum(len(f) for name in SIZES for pair in held[name] for f in set(pair)), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.5, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "robots.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    large = episodes.write(measure.DATA / "robots", 40, 6)
    small_steps = episodes.write(measure.DATA / "robots-small", 20, 250, small=True)
    cases = {
        "robot steps": (large[:4], SIZES),
        "ten times the data": (large, SIZES),
        "1 million small steps": (small_steps, {CAMERAS[0]: 16}),
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHREC_IO_CACHE"] = cache
        sizes = {}
        for name, (files, cameras) in cases.items():
            sizes[name] = once(indexing, files) | once(opening, files, cameras)
            print(name, sizes[name], flush=True)
        results = {"sizes": sizes, "bytes_read": once(bytes_read, large)}
        results["rates"] = rates(large, args.runs, args.seconds)
    measure.save(args.output, results)


if __name__ == "__main__":
    main()
