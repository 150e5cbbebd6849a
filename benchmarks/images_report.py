"""The ImageNet benchmark's tables, each as a header and rows."""

import math
from statistics import median
from typing import Any

from .imagenet import PIPELINES
from .images import PROFILED
from .measure import load


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    recipes = load("images")["recipes"]
    peers = [name for name, pipeline in PIPELINES.items() if pipeline.is_peer]
    dali = [name for name in peers if name.startswith("DALI")]

    def rate(recipe: str, name: str) -> float:
        return median(recipes[recipe][name]["runs"])

    def row(measure: str, target: str, figure: str, is_met: bool) -> list[str]:
        return [measure, target, figure if is_met else f"**{figure}**"]

    def over(measure: str, target: float, recipe: str, names: list[str]) -> list[str]:
        ratio = rate(recipe, PROFILED) / max(rate(recipe, name) for name in names)
        ratio = math.floor(100 * ratio) / 100  # Never rounded up to a pass.
        return row(measure, f"{target:g} or more", f"{ratio:.2f}", ratio >= target)

    targets = [
        over("Training: `Loader`'s rate, over the fastest peer's", 1.5, "training", peers),
        over("The same, over DALI's faster rate", 2, "training", dali),
        over("Evaluation: `Loader`'s rate, over the fastest peer's", 1.2, "evaluation", peers),
    ]
    profile = recipes["training"][PROFILED].get("profile", {})
    if profile:
        share = profile["Python"]
        measure = "Training: Python's share of `Loader`'s CPU time"
        targets.append(row(measure, "Under 3%", f"{share:.1f}%", share < 3))
    rates = [
        [name, *(f"{rate(recipe, name):,.0f}" for recipe in recipes), f"{found['mean_area']:.2f}"]
        for name, found in recipes["training"].items()
    ]
    return {
        "image_targets": (["Measure", "Target", "Measured"], targets),
        "image_rates": (["Images a second", *recipes, "A training box's mean area"], rates),
        "image_profile": (
            ["", *profile],
            [["Percent of CPU time", *(f"{share:.1f}" for share in profile.values())]],
        ),
    }
