"""Works out the records, features and samples of a `Steps` from its arguments."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ...codec.interface import Array
from ...errors import printable
from ...features.fields import flatten
from ...features.spec import Spec
from ...features.steps.episodes import Feature
from ...features.values import Values, offsets_of
from ...plan.steps import Numbering, whole_windows
from ..dataset import TFRecordDataset
from ..indexed import Indexed, in_range
from .prepared import SampleFeature
from .whole import Episode, WholeEpisodes
from .windows import StepWindows


def records_of(episodes: Any) -> tuple[TFRecordDataset, Array | None]:
    """Unwrap any Subsets. Return the dataset, and the records that they select (None: all)."""
    if type(episodes) is Subset:
        dataset, numbers = records_of(episodes.dataset)
        chosen = in_range(episodes.indices, len(dataset if numbers is None else numbers))
        return dataset, chosen if numbers is None else numbers[chosen]
    if not isinstance(episodes, TFRecordDataset):
        raise TypeError(
            f"Steps takes a TFRecordDataset or a Subset of one, not {type(episodes).__name__}. "
            "To join several, make Steps of each, and give those to Mixture or ConcatDataset."
        )
    if episodes.transform is not None or type(episodes).__getitem__ is not Indexed.__getitem__:
        raise ValueError(
            "Steps never makes a whole episode, so it cannot run the episodes' own transform or "
            "__getitem__. Give Steps a prepare= for episodes, or a transform= for samples."
        )
    return episodes, None


def in_group(group: str | None, name: str) -> bool:
    return group is None or name.startswith(group.rstrip("/") + "/")


def features_of(
    dataset: TFRecordDataset, group: str | None, windowed: Collection[str]
) -> dict[str, Feature]:
    """Return the dataset's features by their full paths, each marked as per step or not."""
    if not isinstance(dataset.features, Mapping):
        raise TypeError("Steps needs episodes whose features= is a dict of specs.")
    if not (group is None or isinstance(group, str)):
        raise TypeError(f"group must be a path or None, not {group!r}.")
    features = {}
    for field in flatten(dataset.features):
        if (name := field.name) in features:
            raise ValueError(f'Two features have the path "{printable(name)}". Rename one.')
        # A goal frame is a second spec on a per-step key, and may have any name.
        belongs = in_group(group, name) or (name in windowed and in_group(group, field.key))
        features[name] = Feature(field, belongs and field.spec._is_sequence)
    if not any(feature.is_per_step for feature in features.values()):
        where = "" if group is None else f' under "{group}/"'
        advice = (
            "" if group is None else " Name their group with group=, or pass group=None for all."
        )
        raise ValueError(
            f"The episodes have no VarLen or FeatureList{where}, so they have no steps. Their "
            f"features are: {printable(', '.join(features))}.{advice}"
        )
    return features


def with_images(
    prepared: Mapping[str, SampleFeature], features: Mapping[str, Feature]
) -> dict[str, SampleFeature]:
    """Add the images, which `prepare` never sees, to its features. Keeps the stored order."""
    leaves = {}
    for name, feature in features.items():
        if feature.field.spec._is_image:
            if any(f"{n}/".startswith(f"{name}/") or name.startswith(f"{n}/") for n in prepared):
                raise ValueError(
                    f'prepare returns a value where the images "{name}" go. Rename it.'
                )
            leaves[name] = SampleFeature(feature.field.path, feature.is_per_step, feature.spec)
        elif name in prepared:
            leaves[name] = prepared[name]
    return leaves | dict(prepared)


def samples(
    whole: WholeEpisodes,
    windows: StepWindows,
    keep: Callable[[Any], Any] | None,
    read: Callable[[Array], Iterable[dict[int, Episode]]],
) -> Numbering:
    """Number the steps that are kept, and whose windows are not dropped."""
    lengths = whole.episodes.lengths
    dropping = [offsets for name, offsets in windows.fixed.items() if windows.edges[name] == "drop"]
    firsts, counts = whole_windows(lengths, dropping)
    if keep is None and not windows.drops_by_function:
        return Numbering(firsts, counts)
    bounds = offsets_of(counts)
    mask = np.full(bounds[-1], keep is None)
    if keep is not None:
        for episodes in read(np.flatnonzero(lengths)):
            for number, episode in episodes.items():
                kept = _kept(whole.call(keep, "keep", number, episode), whole, number)
                mask[bounds[number] : bounds[number + 1]] = kept[firsts[number] :][: counts[number]]
    if windows.drops_by_function:
        for number in np.flatnonzero(counts).tolist():
            steps = firsts[number] + np.arange(counts[number])
            mask[bounds[number] : bounds[number + 1]] &= windows.stay_inside(steps, lengths[number])
    return Numbering(firsts, counts, mask)


def _kept(answer: Any, whole: WholeEpisodes, number: int) -> Array:
    """Check what `keep` returned for an episode, and return it as one bool for each step."""
    kept = np.asarray(answer.detach().cpu() if hasattr(answer, "detach") else answer)
    length = int(whole.episodes.lengths[number])
    if kept.dtype != bool or kept.shape not in ((), (length,)):
        found = f"{kept.dtype} of shape {kept.shape}" if kept.ndim else f"{answer!r:.60}"
        raise ValueError(
            f"{whole.place(number)}: keep must return one bool, or one for each of the episode's "
            f"{length} steps, but returned {found}."
        )
    return np.broadcast_to(kept, length)


def empty_column(spec: Spec) -> Values:
    """Return the column of a dataset without samples."""
    return spec._no_items() if spec._stacks else []
