"""The tables of packing, buckets and samplers, each as a header and rows."""

from statistics import median
from typing import Any

from .measure import load


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    results = load("sequences")
    packers = [
        [name, f"{median(found['runs']):,.0f}", f"{found['padding']:.2%}"]
        for name, found in results["packers"].items()
    ]
    packers.append(["BucketSampler, which cuts nothing", "", f"{results['bucket_padding']:.2%}"])
    samplers = [[name, f"{median(runs):,.0f}"] for name, runs in results["samplers"].items()]
    opening = [[name, *found.values()] for name, found in results["opening"].items()]
    return {
        "packers": (["", "Rows a second", "Padding"], packers),
        "samplers": (["`Loader` on tokens", "Records a second"], samplers),
        "opening": (["Opening `Packed`", "Seconds", "Peak MB", "A worker's MB"], opening),
    }
