"""The tables of the detection and multi-crop benchmark, each as a header and rows."""

from statistics import median
from typing import Any

from .measure import load
from .vision_recipes import PIPELINES


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    workloads = load("vision")["workloads"]

    def rate(workload: str, name: str) -> float:
        return median(workloads[workload][name]["runs"])

    rates = [[name, *(f"{rate(each, name):,.0f}" for each in workloads)] for name in PIPELINES]
    return {"vision_rates": (["Images a second", *workloads], rates)}
