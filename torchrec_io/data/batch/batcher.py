"""From samples to a batch, by their specs. Importing this teaches `default_collate` to do so."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from ...codec.interface import Allocate
from ...errors import FeatureError
from ...features import explain
from ...features.blob import Blob
from ...features.fields import Field, Path, nest
from ...features.lists import is_text
from ...features.sequences import FeatureList, VarLen
from ...features.spec import Spec
from ...features.values import Misfit, Values, row_of, stack
from ..transfer import handoff
from ..transfer.tensors import is_plain, to_array, to_torch
from .rows import Block, Row, Rows, Sample


def collate(samples: Sequence[Any], fields: Sequence[Field] = ()) -> Any:
    """Return one batch. `fields` describes samples that do not know their own specs."""
    allocate = handoff.allocator()
    if isinstance(samples, Rows) and (block := samples.whole_block()) is not None:
        return block.batch(allocate)
    if not len(samples):
        raise ValueError("A batch needs at least one sample.")
    if set(map(type, samples)) == {Row}:
        runs = [(block, list(rows)) for block, rows in groupby(samples, attrgetter("block"))]
        if all(block is not None and block.fields is samples[0].fields for block, _ in runs):
            return _gather(
                [(block, [row.number for row in rows]) for block, rows in runs], allocate
            )
    known = {id(each.fields): each.fields for each in samples if isinstance(each, Row | Sample)}
    described = [field for group in (fields, *known.values()) for field in group]
    # Without specs, a key reads as an empty list until some record gives it a kind.
    specs = {field.path: field.spec for field in sorted(described, key=lambda f: f.spec._stacks)}
    batch = _merge(list(samples), (), specs, allocate)
    return (
        handoff.Collated(batch)
        if type(batch) is list and isinstance(samples[0], tuple | list)
        else batch
    )


def _gather(runs: list[tuple[Block, list[int]]], allocate: Allocate) -> dict[str, Any]:
    """Batch rows that nobody has looked at, straight from their blocks' arrays."""
    count = sum(len(numbers) for _, numbers in runs)
    picks = [_as_index(numbers) for _, numbers in runs]
    batch = []
    for i, field in enumerate(runs[0][0].fields):
        columns = [block.decoded.columns[i] for block, _ in runs]
        arrays = [column for column in columns if isinstance(column, np.ndarray)]
        values: Values
        if len(arrays) == len(runs) and len({(a.shape[1:], a.dtype) for a in arrays}) == 1:
            values = allocate((count, *arrays[0].shape[1:]), arrays[0].dtype)
            np.concatenate([a[pick] for a, pick in zip(arrays, picks, strict=True)], out=values)
        else:
            values = [row_of(c, n) for c, (_, ns) in zip(columns, runs, strict=True) for n in ns]
        try:
            batch.append((field.path, to_torch(field.spec._batch(values, allocate))))
        except Misfit as misfit:
            block, misfit.row = [(block, n) for block, ns in runs for n in ns][misfit.row]
            raise explain.misfit_error(block.decoded.records, field, misfit) from None
    return nest(batch)


def _as_index(numbers: list[int]) -> Any:
    run = range(numbers[0], numbers[0] + len(numbers))
    return slice(run.start, run.stop) if numbers == list(run) else np.array(numbers)


def _merge(values: list[Any], path: Path, specs: dict[Path, Spec], allocate: Allocate) -> Any:
    """Batch values that a transform or the user may have changed."""
    first, spec = values[0], specs.get(path)
    if isinstance(first, Mapping):
        names = dict.fromkeys(name for value in values for name in value)
        return {
            name: _merge(_pick(values, (*path, name), specs), (*path, name), specs, allocate)
            for name in names
        }
    if spec and not spec._stacks and (isinstance(first, list) or isinstance(spec, Blob)):
        return values
    # The default would transpose lists of strings, and so mix up the samples.
    if isinstance(first, bytes | str) or (
        isinstance(first, list) and all(not value or is_text(value) for value in values)
    ):
        return values
    if not all(map(is_plain, values)):
        return default_collate(values)
    arrays = list(map(to_array, values))
    try:
        if spec and spec._stacks and first.ndim:
            return to_torch(spec._batch(arrays, allocate))
        return to_torch(stack(arrays, None, allocate))
    except Misfit as misfit:
        if len({value.dtype for value in values}) > 1 and not spec:
            return default_collate(values)  # It promotes.
        advice = "" if spec else " For plain dicts, Collate(features=...) batches by the specs."
        raise FeatureError(
            f'Sample {misfit.row} of the batch: "{_name(path)}" {misfit.problem}{advice}'
        ) from None


def _pick(samples: list[Any], path: Path, specs: dict[Path, Spec]) -> list[Any]:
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


def _default_collate(samples: Sequence[Any], *, collate_fn_map: object = None) -> Any:
    return handoff.for_main_process(collate(samples))


default_collate_fn_map[Row] = default_collate_fn_map[Sample] = _default_collate
