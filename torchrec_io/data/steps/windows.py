"""The windows of `Steps`: their offsets and edges, and arranging decoded steps into them."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...codec.interface import Allocate, Array, Misfit
from ...features.explain import unknown_name_error
from ...features.fixed import Fixed
from ...features.seeds import Seeds
from ...features.spec import Spec
from ...features.steps import LISTED
from ...features.values import Values, nested, rows_of, stack
from .. import randomness

Offsets: TypeAlias = Iterable[int] | Callable[[int, int], Iterable[int]]

_EDGES = ("repeat", "zero", "drop")
_FARTHEST = 2**40


class StepWindows:
    """Each windowed feature's offsets and edge, by its name."""

    def __init__(
        self, windows: Mapping[str, Offsets] | None, edge: str | Mapping[str, str]
    ) -> None:
        if windows is None:
            windows = {}
        if not isinstance(windows, Mapping):
            raise TypeError(
                f'windows must be a dict like {{"steps/action": range(16)}}, not {windows!r}.'
            )
        for name, offsets in windows.items():
            if isinstance(offsets, Mapping):
                raise TypeError(
                    f'windows takes full paths, such as "{name}/action", not nested dicts.'
                )
        self.names = list(windows)
        self.fixed = {name: _checked(name, w) for name, w in windows.items() if not callable(w)}
        self._functions = {name: w for name, w in windows.items() if callable(w)}
        self._sizes: dict[str, int] = {}  # How many offsets each function gave at first.
        for value in edge.values() if isinstance(edge, Mapping) else [edge]:
            if value not in _EDGES:
                raise ValueError(f'edge must be "repeat", "zero" or "drop", not {value!r}.')
        edges = edge if isinstance(edge, Mapping) else dict.fromkeys(windows, edge)
        for name in edges:
            if name not in windows:
                raise unknown_name_error(
                    "edge= names a feature that has no window:", name, self.names
                )
        self.edges = dict.fromkeys(windows, "repeat") | dict(edges)
        self.dropping_functions = [name for name in self._functions if self.edges[name] == "drop"]

    def offsets(self, steps: Array, lengths: Array, seeds: Seeds) -> dict[str, Array]:
        """Return each window's offsets: `[W]`, or `[B, W]` from a function.

        A function that several features share is called once, so they get the same random draw.
        """
        found = dict(self.fixed)
        for name, function in self._functions.items():
            first = next(other for other, same in self._functions.items() if same == function)
            found[name] = found[first] if first != name else self._call(name, steps, lengths, seeds)
        return found

    def _call(self, name: str, steps: Array, lengths: Array, seeds: Seeds) -> Array:
        function, purpose = self._functions[name], f'window of "{name}"'
        results = []
        for row, (step, length) in enumerate(zip(steps.tolist(), lengths.tolist(), strict=True)):
            offsets = _checked(name, randomness.call(function, seeds, row, purpose, step, length))
            if len(offsets) != (size := self._sizes.setdefault(name, len(offsets))):
                raise ValueError(
                    f"The {purpose} gave {len(offsets)} offsets for step {step} of {length}, but "
                    f"{size} for another. Always give as many: those outside the episode are "
                    "marked as not valid."
                )
            results.append(offsets)
        return np.stack(results)

    def stay_inside(self, steps: Array, length: int, kept: Array) -> Array:
        """Narrow `kept` to the steps where functions with edge="drop" stay inside the episode."""
        for name in self.dropping_functions:
            lengths = np.full_like(steps, length)
            offsets = self._call(name, steps, lengths, partial(_refuse_random, name))
            kept = kept & window(steps, lengths, offsets)[1].all(axis=1)
        return kept


def window(steps: Array, lengths: Array, offsets: Array) -> tuple[Array, Array]:
    """Return the `[B, W]` steps at `offsets`, and which lie inside their episodes.

    `offsets` is `[W]` or `[B, W]`. Outside an episode, the nearest step stands in.
    """
    wanted = steps[:, None] + offsets
    nearest = np.minimum(np.maximum(wanted, 0), lengths[:, None] - 1)
    return nearest, nearest == wanted


def _refuse_random(name: str) -> Array:
    raise ValueError(
        f'The window of "{name}" is random, so edge="drop" cannot tell which steps are samples. '
        'Name the features to drop by, as in edge={"steps/action": "drop"}.'
    )


def _checked(name: str, offsets: Any) -> Array:
    is_list = np.iterable(offsets) and not isinstance(offsets, str | bytes | set | frozenset)
    array = np.asarray(offsets if hasattr(offsets, "shape") or not is_list else list(offsets))
    if not (is_list and array.ndim == 1 and array.dtype.kind in "iu" and len(array)):
        raise ValueError(
            f'The window of "{name}" must be one or more integers, such as [-1, 0] or range(16), '
            f"not {offsets!r:.60}."
        )
    # Any offset this far is outside every episode. A farther one could overflow.
    return np.array([min(max(offset, -_FARTHEST), _FARTHEST) for offset in array.tolist()])


class EmptyGroup(Fixed):
    """A stand-in spec for an empty dict in a sample, which has no fields to describe it."""

    def _batch(self, values: Values, allocate: Allocate) -> Any:
        return {}


def window_spec(item: Spec) -> Spec:
    """Return the spec that batches windows, given the spec of one step."""
    return item if item._stacks and not item._is_ragged else LISTED


def arrange(values: Values, inside: Array, item: Spec, edge: str) -> Values:
    """Arrange the decoded steps of all windows as `[B, W]`, like their mask `inside`."""
    stacks = window_spec(item)._stacks
    blank = ~inside if edge == "zero" else np.zeros_like(inside)
    if isinstance(values, np.ndarray) and stacks:
        windows = values.reshape(*blank.shape, *values.shape[1:])
        if blank.any():
            windows[blank] = np.zeros((), windows.dtype)
        return windows
    # Editing a repeated step in place must not change another.
    steps = list(rows_of(values) if stacks else map(deepcopy, rows_of(values)))
    for place in np.flatnonzero(blank).tolist():
        steps[place] = steps[place][:0] if item._is_ragged else _zeros(steps[place])
    groups = nested(steps, blank.shape[1:])
    for row, group in enumerate(groups if stacks else []):
        try:
            groups[row] = stack(group, getattr(item, "pad", None), item._allocator(np.empty))
        except Misfit as misfit:
            raise Misfit(row, f"in one window {misfit.problem}") from None
    return groups


def _zeros(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_zeros, value))
    return np.zeros_like(value) if isinstance(value, np.ndarray) else type(value)()
