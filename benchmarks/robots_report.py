"""The robot benchmark's tables, each as a header and rows."""

from statistics import median
from typing import Any

from .measure import load
from .robots import LARGE_BUFFER

SIZES = {
    "steps": "Steps",
    "data_mb": "Data, MB",
    "index_percent": "Step index, %",
    "index_mb_per_s": "Built at, MB/s",
    "first_batch_s": "First batch, s",
    "peak_mb": "Memory, MB",
}


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    results = load("robots")
    rates = [[name, f"{median(found['runs']):,.0f}"] for name, found in results["rates"].items()]
    sizes = [
        [name, *(f"{round(found[key], 2):,}" for key in SIZES)]
        for name, found in results["sizes"].items()
    ]
    other = [
        ["Bytes that we read, over the frames held", f"{results['bytes_read']:.2f}"],
        [f"Memory of {LARGE_BUFFER}", f"{results['rates'][LARGE_BUFFER]['peak_mb']:,} MB"],
    ]
    return {
        "robot_rates": (["", "Steps a second"], rates),
        "robot_sizes": (["", *SIZES.values()], sizes),
        "robot_other": (["", "Measured"], other),
    }
