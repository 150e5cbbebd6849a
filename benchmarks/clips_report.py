"""The tables of the video and speech benchmark, each as a header and rows."""

import math
from statistics import median
from typing import Any

from .clips import ANTIALIASED, CROPS, OURS, SOUNDFILE, TF_DATA, VIDEO, WHOLE
from .measure import load


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    results = load("clips")
    rates = {
        workload: {name: median(found["runs"]) for name, found in contenders.items()}
        for workload, contenders in results["rates"].items()
    }

    def row(measure: str, target: str, figure: float, is_met: bool) -> list[str]:
        return [measure, target, f"{figure:.2f}" if is_met else f"**{figure:.2f}**"]

    def over(measure: str, target: float, workload: str, *peers: str) -> list[str]:
        ratio = rates[workload][OURS] / max(rates[workload][peer] for peer in peers)
        ratio = math.floor(100 * ratio) / 100  # Never rounded up to a pass.
        return row(measure, f"{target:g} or more", ratio, ratio >= target)

    read = results["bytes_read"]
    targets = [
        over("Video clips, over the fastest peer", 2.5, VIDEO, TF_DATA, ANTIALIASED),
        row("Bytes read, over the frames held", "1.5 at most", read, read <= 1.5),
        over("Bucketed speech, over soundfile alone", 0.8, WHOLE, SOUNDFILE),
        over("Random crops of 2 s, over soundfile alone", 0.8, CROPS, SOUNDFILE),
    ]
    return {
        "clip_targets": (["Measure", "Target", "Measured"], targets),
        "clip_rates": (["", "Clips a second"], [[k, f"{v:,.0f}"] for k, v in rates[VIDEO].items()]),
        "speech_rates": (
            ["Seconds of sound a second", "Bucketed", "Crops of 2 s"],
            [[k, f"{v:,.0f}", f"{rates[CROPS][k]:,.0f}"] for k, v in rates[WHOLE].items()],
        ),
    }
