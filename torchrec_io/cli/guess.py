"""Guessing the shape and dtype of a raw array from its size and from other features."""

import math
from collections.abc import Mapping, Sequence

_DTYPE_OF_WIDTH = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}


def shape(key: str, integers: Mapping[str, Sequence[int]]) -> tuple[list[int], list[str]]:
    """Return the likely shape of the feature `key`, and the integer features that give it."""
    names = _shape_features(key, integers)
    return [dim for name in names for dim in integers[name]], names


def _shape_features(key: str, integers: Mapping[str, Sequence[int]]) -> list[str]:
    folder = key[: key.rfind("/") + 1]
    for prefix in (f"{key}/", f"{key}_", folder, ""):
        if integers.get(f"{prefix}shape"):
            return [f"{prefix}shape"]
        for names in (["height", "width"], ["rows", "cols"]):
            if all(integers.get(prefix + name) for name in names):
                depth = [name for name in ("depth", "channels") if integers.get(prefix + name)]
                return [prefix + name for name in names + depth[:1]]
    return []


def raw_layout(size: int, shape: Sequence[int]) -> tuple[str, tuple[int, ...]] | None:
    """Return a dtype and shape that account for `size` bytes, adding colour channels if need be."""
    count = math.prod(shape)
    if not shape or min(shape) <= 0 or size % count:
        return None
    if (width := size // count) in _DTYPE_OF_WIDTH:
        return _DTYPE_OF_WIDTH[width], tuple(shape)
    if len(shape) == 2 and width % 3 == 0 and width // 3 in _DTYPE_OF_WIDTH:
        return _DTYPE_OF_WIDTH[width // 3], (*shape, 3)
    return None
