"""The general way to a batch, value by value, for samples that the user's code has had."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from ...codec.interface import Allocate, Array
from ...errors import FeatureError
from ...features.blob import Blob
from ...features.fields import Path
from ...features.lists import is_text
from ...features.sequences import FeatureList, VarLen
from ...features.spec import Spec
from ...features.tfds.specs import StepImages
from ...features.values import Misfit, stack
from ..transfer.tensors import plain_arrays, to_torch

_NAME_A_SPEC = (
    " Where no spec describes the values, as for plain dicts or what a transform has made, "
    "Collate(features=...) gives one to batch them by, such as VarLen(dtype, pad=0)."
)


def merge(values: list[Any], path: Path, specs: dict[Path, Spec], allocate: Allocate) -> Any:
    """Batch what the samples have at `path`, by the spec for that path if there is one."""
    first, spec = values[0], specs.get(path)
    if isinstance(first, Mapping):
        names = dict.fromkeys(name for value in values for name in value)
        return {
            name: merge(_pick(values, (*path, name), specs), (*path, name), specs, allocate)
            for name in names
        }
    if spec and not spec._stacks and (isinstance(first, list) or isinstance(spec, Blob)):
        return values
    if isinstance(spec, StepImages) and any(isinstance(value, list) for value in values):
        return list(map(list, values))
    # The default would transpose lists of strings, and so mix up the samples.
    if isinstance(first, bytes | str) or (
        isinstance(first, list) and all(not value or is_text(value) for value in values)
    ):
        return values
    if (arrays := plain_arrays(values)) is None:
        return default_collate(values)
    try:
        if spec and spec._stacks and first.ndim and not _is_one_item(arrays, spec):
            return to_torch(spec._batch(arrays, allocate))
        return to_torch(stack(arrays, None, allocate))
    except Misfit as misfit:
        if len({value.dtype for value in values}) > 1 and not spec:
            return default_collate(values)  # It promotes.
        advice = "" if spec and spec._stacks else _NAME_A_SPEC
        subject = f': "{_name(path)}"' if path else ""
        raise FeatureError(
            f"Sample {misfit.row} of the batch{subject} {misfit.problem}{advice}"
        ) from None


def _is_one_item(arrays: list[Array], spec: Spec) -> bool:
    """Whether a transform has picked one item of a sequence, which must not be joined up."""
    if not isinstance(spec, VarLen | FeatureList):
        return False
    shape = spec._item._shape
    return shape is not None and all(
        array.ndim == len(shape) and all(map(lambda n, size: n in (None, size), shape, array.shape))
        for array in arrays
    )


def _pick(samples: list[Any], path: Path, specs: dict[Path, Spec]) -> list[Any]:
    """Return each sample's value for the last key of `path`."""
    name = path[-1]
    if isinstance(specs.get(path), VarLen | FeatureList):  # Missing is empty.
        values = [sample.get(name, []) for sample in samples]
        model: Any = next((v for v in values if torch.is_tensor(v) and v.ndim), [])
        return [model[:0] if isinstance(value, list) and not value else value for value in values]
    for i, sample in enumerate(samples):
        if name not in sample:
            raise FeatureError(
                f'Sample {i} of the batch has no "{_name(path)}", but others do. '
                "Give all samples the same keys."
            )
    return [sample[name] for sample in samples]


def _name(path: Path) -> str:
    return "/".join(map(str, path))
