"""The robot benchmark's tables, each as a header and rows."""

import math
from statistics import median
from typing import Any

from .measure import load
from .robots import ANTIALIASED, LARGE_BUFFER, OURS, SMALL_BUFFER


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    results = load("robots")
    rates = {name: median(found["runs"]) for name, found in results["rates"].items()}
    sizes, bytes_read = results["sizes"], results["bytes_read"]
    base, large, small = sizes.values()

    def row(measure: str, target: str, figure: str, is_met: bool) -> list[str]:
        return [measure, target, figure if is_met else f"**{figure}**"]

    def over(measure: str, target: float, peer: float) -> list[str]:
        ratio = math.floor(100 * rates[OURS] / peer) / 100  # Never rounded up to a pass.
        return row(measure, f"{target:g} or more", f"{ratio:.2f}", ratio >= target)

    def under(measure: str, target: int, value: float, unit: str) -> list[str]:
        return row(measure, f"Under {target}{unit}", f"{value:.3g}{unit}", value < target)

    speed, peer_mb = large["index_mb_per_s"], results["rates"][LARGE_BUFFER]["peak_mb"]
    targets = [
        over("`Loader`'s rate, over tf.data's", 1.2, max(rates[LARGE_BUFFER], rates[SMALL_BUFFER])),
        over("The same, where tf.data antialiases", 3, rates[ANTIALIASED]),
        row(
            "Bytes read, over the frames held",
            "1.5 at most",
            f"{bytes_read:.2f}",
            bytes_read <= 1.5,
        ),
        under("Memory", 200, base["peak_mb"], " MB"),
        under("The same, at ten times the data", 200, large["peak_mb"], " MB"),
        ["tf.data's memory, with a buffer of 50,000 steps", "", f"{peer_mb:,} MB"],
        under("First batch", 1, large["first_batch_s"], " s"),
        under("The same, on 1 million small steps", 1, small["first_batch_s"], " s"),
        under("The step index, as a share of the data", 3, large["index_percent"], "%"),
        row("Building it", "500 MB/s or more", f"{speed:,} MB/s", speed >= 500),
    ]
    return {
        "robot_targets": (["Measure", "Target", "Measured"], targets),
        "robot_rates": (["", "Steps a second"], [[k, f"{v:,.0f}"] for k, v in rates.items()]),
        "robot_sizes": (
            ["", "Steps", "Data, MB", "Step index, %", "Built at, MB/s"],
            [
                [
                    name,
                    f"{s['steps']:,}",
                    f"{s['data_mb']:,}",
                    f"{s['index_percent']:.2f}",
                    s["index_mb_per_s"],
                ]
                for name, s in sizes.items()
            ],
        ),
    }
