"""Records a second, beside the peers: `python -m benchmarks.speed`."""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from . import measure
from .contenders import CONTENDERS, CORES, DEVICE, LIMIT
from .workloads import PLAIN, WORKLOADS, Workload, prepare

MEGABYTES = 400
BUSY_STEP = 0.002
BUSY_WORKLOADS = ("tokens", "tensors")
BUSY_CONTENDERS = ("tf.data", "tf.data, parallel reads", "Loader, shuffled")
BUSY_CONTENDERS += ("DataLoader, shuffled", "DataLoader, shuffled, 2 workers")


def as_numpy(value: Any) -> Any:
    # TensorFlow's public numpy() copies, which would be unfair to it.
    return value._numpy() if hasattr(value, "_numpy") else np.asarray(value)


def is_ragged(value: Any) -> bool:
    return type(value).__name__ in ("Ragged", "RaggedTensor")


def summarise(workload: Workload, batches: Iterable[Any]) -> list[tuple[str, list[float]]]:
    """Describe each record, in a way that does not depend on the order or the library."""
    records = []
    for batch in batches:
        for row in range(workload.batch_size):
            digest, thumbnail = hashlib.sha256(), []
            for name, feature in workload.features.items():
                value = batch[name]
                if feature.form in ("ragged", "hashed"):
                    splits = as_numpy(getattr(value, "row_splits", getattr(value, "offsets", None)))
                    array = as_numpy(value.values)[splits[row] : splits[row + 1]]
                else:
                    array = as_numpy(value)[row]
                if feature.form == "jpeg":  # Decoders round differently.
                    array = array.transpose(1, 2, 0) if len(array) == 3 else array
                    thumbnail = array.reshape(5, 75, 5, 100, 3).mean((1, 3)).ravel().tolist()
                    continue
                varies = feature.form in ("steps", "ragged", "hashed")
                shape = array.shape[1:] if varies else array.shape
                if (array.dtype, shape) != (feature.dtype, feature.shape):
                    raise TypeError(f"{name} is {array.dtype} {array.shape}")
                content = array.tobytes()  # Padding depends on the rest of the batch.
                digest.update(content.rstrip(b"\0") if feature.form == "steps" else content)
            records.append((digest.hexdigest(), thumbnail))
    return sorted(records)


def rate(batches: Iterable[Any], seconds: float, step: float) -> float:
    """Time whole epochs for at least `seconds`. An epoch that takes thrice that is cut short."""
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for batch in batches:
            dense = (value for value in batch.values() if not is_ragged(value))
            if not getattr(touched := next(dense), "is_meta", False):
                (touched := as_numpy(touched)).flat[-1]
            count += touched.shape[0]
            now = time.perf_counter()
            while time.perf_counter() < now + step:  # It holds the GIL, as the worst step would.
                pass
            if now - start > 3 * seconds:
                return count / (time.perf_counter() - start)
    return count / (time.perf_counter() - start)


def serve(pipe: Connection, contender_name: str, workload_name: str) -> None:
    """Run one contender in a process of its own."""
    contender, workload = CONTENDERS[contender_name], WORKLOADS[workload_name]
    os.environ.update(TORCHREC_IO_ENGINE=contender.engine, TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    importlib.import_module(contender.base)
    bare, batches = measure.own_megabytes(), []
    while request := pipe.recv():
        command, *arguments = request
        if command == "check":
            pipe.send(summarise(workload, contender.make(workload, *arguments)))
        elif command == "open":
            batches = contender.make(workload, *arguments)
            pipe.send(None)
        elif command == "time":
            pipe.send(rate(batches, *arguments))
        else:
            pipe.send(sum(measure.workers_megabytes()) - bare)


class Process:
    def __init__(self, contender: str, workload: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, contender, workload))
        self._process.start()

    def ask(self, *request: Any) -> Any:
        self._pipe.send(request)
        return self._pipe.recv()

    def peak_megabytes(self, seconds: float) -> float:
        """Watch the memory during one more run. The kernel's own peak would count mapped shards."""
        self._pipe.send(("time", seconds, 0))
        peak = 0.0
        while not self._pipe.poll(0.002):
            peak = max(peak, measure.own_megabytes(self._process.pid))
        self._pipe.recv()
        return peak + self.ask("memory")

    def close(self) -> None:
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()


def agree(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) > 0 and all(
        a[0] == b[0] and np.allclose(a[1], b[1], atol=2) for a, b in zip(one, other, strict=True)
    )


def run(name: str, contenders: list[str], runs: int, seconds: float) -> dict[str, Any]:
    sample, files = prepare(name, measure.DATA, 1), prepare(name, measure.DATA, MEGABYTES)
    contenders = [each for each in contenders if CONTENDERS[each].reads(WORKLOADS[name])]
    if name not in PLAIN:
        contenders = [each for each in contenders if each != DEVICE]
    if name == "JPEG":  # Batches under way at the cut-off go uncounted, and these take long.
        seconds *= 3
    results: dict[str, Any] = {each: {"runs": []} for each in contenders}
    with ExitStack() as stack:
        processes = {each: Process(each, name) for each in contenders}
        for process in processes.values():
            stack.callback(process.close)
        expected = None
        for each, process in processes.items():
            if each not in (LIMIT, DEVICE):  # These two give no values.
                found = process.ask("check", sample)
                if not agree(expected := expected or found, found):
                    raise AssertionError(f"{each} reads other values from {name}")
            process.ask("open", files)
            process.ask("time", seconds / 2, 0)
        for _ in range(runs):
            measure.warm(files)
            for each, process in processes.items():
                measure.settle()
                results[each]["runs"].append(round(process.ask("time", seconds, 0), 1))
        for each, process in processes.items():
            results[each]["peak_mb"] = round(process.peak_megabytes(seconds))
        for _ in range(runs if name in BUSY_WORKLOADS else 0):
            for each in [each for each in BUSY_CONTENDERS if each in processes]:
                measure.settle()
                busy = processes[each].ask("time", seconds, BUSY_STEP)
                results[each].setdefault("busy_runs", []).append(round(busy, 1))
    for each, result in results.items():
        median = statistics.median(result["runs"])
        print(f"{name:13} {each:42} {median:12,.0f}/s {result['peak_mb']:6} MB", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "speed.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    results = {name: run(name, args.contenders, args.runs, args.seconds) for name in args.workloads}
    measure.save(args.output, {"busy_step_seconds": BUSY_STEP, "workloads": results})


if __name__ == "__main__":
    main()
