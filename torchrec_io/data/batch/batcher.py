"""From samples to a batch, by their specs. Importing this teaches `default_collate` to do so."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...codec.interface import Allocate, Array, Misfit
from ...errors import FeatureError
from ...features import explain
from ...features.blob import Blob
from ...features.columns import Columns, Picks
from ...features.fields import Path, Schema, name_of
from ...features.lists import is_text
from ...features.sequences import FeatureList, VarLen
from ...features.spec import Spec, fits
from ...features.tfds.specs import StepImages
from ...features.values import Values, stack
from ..compat.torch import collate_with, note_collate_errors
from ..transfer import workers
from ..transfer.tensors import FlatBatch, are_strings, plain_arrays, to_torch, with_tensors
from .rows import WIDE, BareRows, BareStrings, BareTensor, Block, Row, Rows, Sample, without_spec
from .samples import Samples, as_list

_WITH_SPECS = (Row, Sample, BareTensor, BareStrings)
_RETURNED_NONE = (
    "A transform must return the sample. To leave samples out, use TFRecordStream(filter=), or a "
    "Subset of a dataset."
)
_NAME_A_SPEC = (
    " Where no spec describes the values, as for plain dicts or what a transform has made, "
    "Collate(features=...) gives one to batch them by, such as VarLen(dtype, pad=0)."
)


def collate(samples: Samples, allocate: Allocate, given: Schema | None = None) -> Any:
    """Return one batch. `given` describes samples that do not know their own specs.

    If all the values are still in columns, it is a `FlatBatch`, whose tensors are yet to be made.
    """
    if isinstance(samples, Block | Rows | BareRows) and (columns := samples.give_away()):
        return _from_columns(columns, allocate, given)
    if not len(samples := as_list(samples)):
        raise ValueError("A batch needs at least one sample.")
    kinds = set(map(type, samples))
    if NoneType in kinds:
        raise TypeError(f"A batch cannot be made of None. {_RETURNED_NONE}")
    if kinds == {Row} and _can_join(samples, given):
        return _from_rows(samples, allocate, given)
    batch = _merge(list(map(without_spec, samples)), (), _specs(samples, given), allocate)
    # Such a list must not be taken for samples, and batched again.
    is_ambiguous = type(batch) is list and isinstance(samples[0], tuple | list | torch.Tensor)
    return workers.Collated(batch) if is_ambiguous else batch


def _from_columns(columns: Columns, allocate: Allocate, given: Schema | None) -> Any:
    """Have each spec pad or stack its column, which most need not."""
    schema = columns.schema.completed_by(given)
    if schema.is_stacked and set(map(type, columns.values)) == {np.ndarray}:
        return FlatBatch.of(schema.nest(columns.values), np.ndarray)
    batch: list[Values] = []
    for field, values in zip(schema.fields, columns.values, strict=True):
        try:
            batch.append(field.spec._batch(values, allocate))
        except Misfit as misfit:
            record, misfit.row = columns.record(misfit.row), 0
            raise explain.misfit_error(record, field, misfit) from None
    tree = schema.nest(batch)
    if type(tree) is list and not are_strings(tree):
        return workers.Collated(with_tensors(FlatBatch.of(tree, np.ndarray)))
    return FlatBatch.of(tree, np.ndarray)


def _can_join(rows: Sequence[Row], given: Schema | None) -> bool:
    """Whether rows have the same keys, and are all in blocks that have the same specs."""
    blocks = set(map(attrgetter("block"), rows))
    schema, names = rows[0].schema, rows[0].names
    if None in blocks or not all(schema.matches(block.schema) for block in blocks):
        return False
    if given and given.fields and len(schema.names) > WIDE and not schema.matches(given):
        return False  # A transform may have returned these rows, and then `given` has a say.
    return all(row.names is names or row.names == names for row in rows)


def _from_rows(rows: Sequence[Row], allocate: Allocate, given: Schema | None) -> Any:
    """Join the columns that nobody has touched, and merge the other values one by one."""
    blocks: list[Any] = list(map(attrgetter("block"), rows))
    part_of = {block: part for part, block in enumerate(dict.fromkeys(blocks))}
    picks = Picks(np.array(list(map(part_of.get, blocks))), np.array([row.number for row in rows]))
    names, parts = rows[0].names, [block.columns for block in part_of]
    touched = set[str]().union(*map(attrgetter("loaded"), rows))
    if not touched and len(names) == len(rows[0].schema.names):
        return _from_columns(Columns.join(parts, picks, allocate), allocate, given)

    schema = rows[0].schema
    kept = [i for name in names if name not in touched for i in schema.names[name]]
    untouched = Schema([schema.fields[i] for i in kept])
    parts = [Columns(untouched, [part.values[i] for i in kept], part.origin) for part in parts]
    batch = with_tensors(_from_columns(Columns.join(parts, picks, allocate), allocate, given))
    others = [{name: row[name] for name in touched} for row in rows]
    batch |= _merge(others, (), _specs(rows, given), allocate)
    return {name: batch[name] for name in names}


def _specs(samples: Sequence[Any], given: Schema | None) -> dict[Path, Spec]:
    schemas = dict.fromkeys(each.schema for each in samples if isinstance(each, _WITH_SPECS))
    completed = [schema.completed_by(given) for schema in schemas if schema]
    fields = [field for schema in (given, *completed) if schema for field in schema.fields]
    # Without specs, a key reads as an empty list until some record gives it a kind. So a spec that
    # stacks is preferred.
    return {field.path: field.spec for field in sorted(fields, key=lambda f: f.spec._stacks)}


def batch_for_main_process(samples: Samples) -> Any:
    """Return one batch of tensors, as `default_collate` must, in a worker or not."""
    return workers.for_main_process(collate(samples, workers.allocator()))


def _merge(values: list[Any], path: Path, specs: dict[Path, Spec], allocate: Allocate) -> Any:
    """Batch what the samples have at `path` value by value, by that path's spec if there is one."""
    first, spec = values[0], specs.get(path)
    if isinstance(first, Mapping):
        paths = {name: (*path, name) for value in values for name in value}
        return {n: _merge(_pick(values, p, specs), p, specs, allocate) for n, p in paths.items()}
    if spec and not spec._stacks and (isinstance(first, list) or isinstance(spec, Blob)):
        return values
    if isinstance(spec, StepImages) and any(isinstance(value, list) for value in values):
        return list(map(list, values))
    # The default would transpose lists of strings, and so mix up the samples.
    are_texts = isinstance(first, list) and all(not value or is_text(value) for value in values)
    if are_texts or isinstance(first, bytes | str):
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
        subject = f': "{name_of(path)}"' if path else ""
        raise FeatureError(
            f"Sample {misfit.row} of the batch{subject} {misfit.problem}{advice}"
        ) from None


def _is_one_item(arrays: list[Array], spec: Spec) -> bool:
    """Whether a transform has picked one item of a sequence, which must not be joined up."""
    shape = spec._item._shape if isinstance(spec, VarLen | FeatureList) else None
    return shape is not None and all(fits(array.shape, shape) for array in arrays)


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
                f'Sample {i} of the batch has no "{name_of(path)}", but others do. '
                "Give all samples the same keys."
            )
    return [sample[name] for sample in samples]


collate_with(batch_for_main_process, *_WITH_SPECS)
note_collate_errors(NoneType, f"If these samples are from torchrec_io: {_RETURNED_NONE}")
