"""Where the CPU time goes, as perf samples it: `python -m benchmarks.profiles`."""

import argparse
import multiprocessing
import os
import shutil
import threading
import warnings
from pathlib import Path

from . import measure
from .contenders import CONTENDERS, CORES
from .speed import MEGABYTES
from .workloads import PLAIN, WORKLOADS, prepare

PARTS = ("kernel", "our C", "isal", "libc")
PATHS = [(name, workload) for name in ("Loader", "Loader, shuffled") for workload in PLAIN]
PATHS += [
    ("Loader, stream", "GZIP"),
    ("Loader, shuffled stream", "spectrograms"),
    ("DataLoader, shuffled, 2 workers", "spectrograms"),
    ("DataLoader, shuffled, 2 workers", "raw images"),
    ("DataLoader, batched stream, 2 workers", "spectrograms"),
    ("DataLoader, batched stream, 2 workers", "raw images"),
]


def profile(contender: str, workload: str, seconds: float) -> dict[str, float]:
    """The loop does nothing with a batch, so that all of the Python is the loader's."""
    files = prepare(workload, measure.DATA, MEGABYTES)
    batches, is_over = CONTENDERS[contender].make(WORKLOADS[workload], files), threading.Event()

    def epoch() -> None:
        for _ in batches:
            pass

    def loop() -> None:
        while not is_over.is_set():
            epoch()

    measure.warm(files)
    epoch()
    pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    (thread := threading.Thread(target=loop)).start()
    try:
        return measure.cpu_shares(pids, seconds, PARTS)
    finally:
        is_over.set()
        thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "profiles.json")
    args, results = parser.parse_args(), {}
    if not shutil.which("perf"):
        print("Without perf, the profiles stay as they are.")
        return
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    multiprocessing.set_start_method("fork")
    warnings.simplefilter("ignore")
    for contender, workload in PATHS:
        shares = profile(contender, workload, args.seconds)
        results.setdefault(contender, {})[workload] = shares
        print(f"{contender:38} {workload:13} {shares}", flush=True)
    measure.save(args.output, {"contenders": results})


if __name__ == "__main__":
    main()
