"""The tables of the detection and multi-crop benchmark, each as a header and rows."""

import math
from statistics import median
from typing import Any

from .measure import load
from .vision_recipes import DETECTION, MULTI_CROP, OURS, PIPELINES

TARGETS = {DETECTION: 2, MULTI_CROP: 1.5}


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    workloads = load("vision")["workloads"]

    def rate(workload: str, name: str) -> float:
        return median(workloads[workload][name]["runs"])

    def over_peers(workload: str, target: float) -> list[str]:
        fastest = max(rate(workload, name) for name in PIPELINES if name != OURS)
        ratio = rate(workload, OURS) / fastest
        ratio = math.floor(100 * ratio) / 100  # Never rounded up to a pass.
        measure = f"{workload.capitalize()}: `Loader`'s rate, over the fastest peer's"
        figure = f"{ratio:.2f}" if ratio >= target else f"**{ratio:.2f}**"
        return [measure, f"{target:g} or more", figure]

    targets = [over_peers(workload, target) for workload, target in TARGETS.items()]
    rates = [[name, *(f"{rate(each, name):,.0f}" for each in TARGETS)] for name in PIPELINES]
    return {
        "vision_targets": (["Measure", "Target", "Measured"], targets),
        "vision_rates": (["Images a second", *TARGETS], rates),
    }
