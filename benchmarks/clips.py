"""Video clips beside tf.data, and speech beside soundfile: `python -m benchmarks.clips`."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from . import measure, speech, videos
from .contenders import CORES
from .robots import once, process

OURS, SOUNDFILE = "Loader", "soundfile alone"
VIDEO, WHOLE, CROPS = "video clips", "speech, bucketed", "speech, crops of 2 s"
TF_DATA, ANTIALIASED = "tf.data", "tf.data with antialiasing"
CONTENDERS: dict[str, dict[str, Callable[[list[str]], Any]]] = {
    VIDEO: {
        OURS: videos.ours,
        "DataLoader, 2 workers": partial(videos.ours, workers=CORES),
        TF_DATA: partial(videos.tf_data, antialias=False),
        ANTIALIASED: partial(videos.tf_data, antialias=True),
    },
    **{
        workload: {
            OURS: partial(speech.ours, crops=workload == CROPS),
            SOUNDFILE: partial(speech.soundfile_alone, crops=workload == CROPS),
        }
        for workload in (WHOLE, CROPS)
    },
}
_READY_MADE = 8  # More batches than any contender makes ahead, while the others are timed.

_process: dict[str, Any] = {}  # What a contender's process keeps between calls.


def start(workload: str, name: str, files: list[str], ramps: list[str]) -> dict[str, Any]:
    """Check a contender's values, and open it for timing. Return what the check found."""
    make, found = CONTENDERS[workload][name], {}
    if workload == VIDEO:
        found["mean_area"] = round(videos.check(make(ramps)), 2)
    else:
        speech.check(make(files), files, workload == CROPS)
    _process["batches"] = make(files)
    next(_process["batches"])
    return found


def rate(workload: str, seconds: float) -> float:
    """Return the clips, or the seconds of sound, that arrive in a second."""
    for _ in islice(_process["batches"], _READY_MADE):
        pass
    amount, began = 0.0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        # Threads finish their batches together, so a run is a whole number of rounds.
        for _, labels, last in islice(_process["batches"], CORES):
            amount += len(labels) if workload == VIDEO else sum(last) / speech.RATE
    return round(amount / (time.perf_counter() - began), 1)


def close() -> None:
    _process.pop("batches", None)


def rates(workload: str, files: list[str], ramps: list[str], args: Any) -> dict[str, Any]:
    results, pools = {}, {}
    with ExitStack() as stack:
        for name in CONTENDERS[workload]:
            pool = stack.enter_context(process("tensorflow" if "tf.data" in name else "torch"))
            stack.callback(pool.submit, close)
            pools[name] = pool
            results[name] = pool.submit(start, workload, name, files, ramps).result() | {"runs": []}
        measure.warm(files)
        for _ in range(args.runs):
            for name, pool in pools.items():
                measure.settle()
                results[name]["runs"].append(pool.submit(rate, workload, args.seconds).result())
    for name, result in results.items():
        print(f"{workload:22} {name:26} {statistics.median(result['runs']):8,.0f}/s", flush=True)
    return results


def bytes_read(files: list[str]) -> float:
    """Return all that the process reads for an epoch of clips, over the frames that they hold."""
    import torchrec_io as tio

    def so_far() -> int:
        return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])

    decoded, encoded = videos.clips(files), videos.clips(files, decode=False)
    list(tio.Loader(decoded, videos.BATCH, seed=1))  # The first epoch also imports modules.
    before = so_far()
    starts = [batch["window"]["step"].tolist() for batch in tio.Loader(decoded, videos.BATCH)]
    read, same = so_far() - before, list(tio.Loader(encoded, videos.BATCH))
    assert starts == [batch["window"]["step"].tolist() for batch in same]
    return round(read / sum(len(f) for batch in same for clip in batch["frames"] for f in clip), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.2, help="the least time for one run")
    parser.add_argument("--output", type=Path, default=measure.RESULTS / "clips.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHREC_IO_CACHE"] = cache
        ramps = videos.write(measure.DATA / "video-ramps", 6, for_check=True)
        clips = videos.write(measure.DATA / "videos", 128)
        sounds = speech.write(measure.DATA / "speech", 1200)
        found = {w: rates(w, clips if w == VIDEO else sounds, ramps, args) for w in args.workloads}
        results = {"bytes_read": once(bytes_read, clips), "rates": found}
    measure.save(args.output, results)


if __name__ == "__main__":
    main()
