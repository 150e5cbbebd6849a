"""The tables of the video and speech benchmark, each as a header and rows."""

from statistics import median
from typing import Any

from .clips import CROPS, VIDEO, WHOLE
from .measure import load


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    results = load("clips")
    rates = {
        workload: {name: median(found["runs"]) for name, found in contenders.items()}
        for workload, contenders in results["rates"].items()
    }

    return {
        "clip_other": (
            ["", "Measured"],
            [["Bytes that we read, over the frames held", f"{results['bytes_read']:.2f}"]],
        ),
        "clip_rates": (["", "Clips a second"], [[k, f"{v:,.0f}"] for k, v in rates[VIDEO].items()]),
        "speech_rates": (
            ["Seconds of sound a second", "Bucketed", "Crops of 2 s"],
            [[k, f"{v:,.0f}", f"{rates[CROPS][k]:,.0f}"] for k, v in rates[WHOLE].items()],
        ),
    }
