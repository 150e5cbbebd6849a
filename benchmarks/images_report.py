"""The ImageNet benchmark's tables, each as a header and rows."""

from statistics import median
from typing import Any

from .images import PROFILED
from .measure import load


def tables() -> dict[str, tuple[list[str], list[list[Any]]]]:
    recipes = load("images")["recipes"]

    def rate(recipe: str, name: str) -> float:
        return median(recipes[recipe][name]["runs"])

    profile = recipes["training"][PROFILED].get("profile", {})
    rates = [
        [name, *(f"{rate(recipe, name):,.0f}" for recipe in recipes), f"{found['mean_area']:.2f}"]
        for name, found in recipes["training"].items()
    ]
    return {
        "image_rates": (["Images a second", *recipes, "A training box's mean area"], rates),
        "image_profile": (
            ["", *profile],
            [["Percent of CPU time", *(f"{share:.1f}" for share in profile.values())]],
        ),
    }
