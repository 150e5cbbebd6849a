"""From samples to a batch, by their specs. Importing this teaches `default_collate` to do so."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from ...codec import memory
from ...codec.interface import Allocate, Array
from ...errors import FeatureError
from ...features import explain
from ...features.blob import Blob
from ...features.fields import Field, Path, nest
from ...features.lists import is_text
from ...features.sequences import FeatureList, VarLen
from ...features.spec import Spec
from ...features.tfds.specs import StepImages
from ...features.values import Flat, Misfit, Values, row_of, stack
from ...records.records import Records
from ..compat import torch as torch_compat
from ..transfer import workers as handoff
from ..transfer.tensors import is_plain, to_array, to_tensor, to_torch
from .bare import BARE, unmarked
from .rows import Block, Row, Rows, Sample

_DESCRIBED = (Row, Sample, *BARE)
_RETURNED_NONE = (
    "A transform must return the sample. To leave samples out, use TFRecordStream(filter=), or a "
    "Subset of a dataset."
)


def collate(samples: Sequence[Any], allocate: Allocate, fields: Sequence[Field] = ()) -> Any:
    """Return one batch. `fields` describes samples that do not know their own specs.

    Each feature's values are brought together, and its spec then batches them.
    """
    if isinstance(samples, Rows) and (block := samples.whole_block()) is not None:
        decoded = block.give_away()
        return _by_specs(decoded.fields, decoded.columns, lambda i: (decoded.records, i), allocate)
    if not len(samples):
        raise ValueError("A batch needs at least one sample.")
    kinds = set(map(type, samples))
    if NoneType in kinds:
        raise TypeError(f"A batch cannot be made of None. {_RETURNED_NONE}")
    if kinds == {Row} and (picks := _untouched(samples)):
        fields = samples[0].fields
        columns = [_gather(picks, i, len(samples), allocate) for i in range(len(fields))]

        def source(i: int) -> tuple[Records, int]:
            return samples[i].block.decoded.records, samples[i].number

        return _by_specs(fields, columns, source, allocate)
    known = {id(each.fields): each.fields for each in samples if isinstance(each, _DESCRIBED)}
    described = [field for group in (fields, *known.values()) for field in group]
    # Without specs, a key reads as an empty list until some record gives it a kind.
    specs = {field.path: field.spec for field in sorted(described, key=lambda f: f.spec._stacks)}
    batch = _merge(list(map(unmarked, samples)), (), specs, allocate)
    # Such a list must not be taken for samples, and batched again.
    is_ambiguous = type(batch) is list and isinstance(samples[0], tuple | list | torch.Tensor)
    return handoff.Collated(batch) if is_ambiguous else batch


def collate_several(samples: Sequence[Any], sizes: list[int], allocate: Allocate) -> list[Any]:
    """Return what `collate` would for consecutive parts of a block's untouched rows."""
    block = samples.whole_block() if isinstance(samples, Rows) else None
    if block is None:
        raise TypeError("Only untouched rows can be cut into batches.")
    decoded, columns = block.give_away(), []
    parts = [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
    for field, values in zip(decoded.fields, decoded.columns, strict=True):
        batch = field.spec._batch
        # Rows of one shape need no padding, so a part of their batch is the batch of that part.
        if type(values) is np.ndarray and type(whole := batch(values, allocate)) is np.ndarray:
            columns.append([to_tensor(_view(whole, part, allocate)) for part in parts])
        else:
            columns.append(
                [to_torch(batch(_part(values, part, allocate), allocate)) for part in parts]
            )
    paths = [field.path for field in decoded.fields]
    return [_nested(zip(paths, row, strict=True)) for row in zip(*columns, strict=True)]


def _part(values: Values, rows: slice, allocate: Allocate) -> Values:
    if isinstance(values, Flat):
        offsets = values.offsets[rows.start : rows.stop + 1]
        return Flat(
            _view(values.values, slice(offsets[0], offsets[-1]), allocate), offsets - offsets[0]
        )
    return values[rows] if isinstance(values, list) else _view(values, rows, allocate)


def _view(array: Array, rows: slice, allocate: Allocate) -> Array:
    """Copy rows that are less aligned than a new array: a matrix product rounds by alignment."""
    part = array[rows]
    if rows.start * array.strides[0] % (16 if part.nbytes < memory.SMALL else 64):
        part = _room_for(len(part), part, allocate)
        part[...] = array[rows]
    return part


def _nested(values: Iterable[tuple[Path, Any]]) -> Any:
    batch = nest(values)
    return handoff.Collated(batch) if type(batch) is list else batch


def _by_specs(
    fields: Sequence[Field],
    columns: list[Values],
    source: Callable[[int], tuple[Records, int]],
    allocate: Allocate,
) -> Any:
    batch = []
    for field, values in zip(fields, columns, strict=True):
        try:
            batch.append((field.path, to_torch(field.spec._batch(values, allocate))))
        except Misfit as misfit:
            records, misfit.row = source(misfit.row)
            raise explain.misfit_error(records, field, misfit) from None
    return _nested(batch)


class _Pick(NamedTuple):
    """Some of a block's rows, and their places in the batch. Each is a slice where it can be."""

    columns: list[Values]
    rows: slice | Array
    places: slice | Array


def _untouched(rows: Sequence[Row]) -> list[_Pick] | None:
    """Return where rows are, if nobody has looked at any and all have the same features."""
    groups: dict[Block, tuple[list[int], list[int]]] = {}
    at = 0
    for block, run in groupby(rows, attrgetter("block")):
        if block is None or (block not in groups and block.fields != rows[0].fields):
            return None
        numbers, places = groups.setdefault(block, ([], []))
        own = [row.number for row in run]
        numbers += own
        places += range(at, at := at + len(own))
    return [_Pick(block.decoded.columns, *map(_as_index, groups[block])) for block in groups]


def _as_index(numbers: list[int]) -> slice | Array:
    run = range(numbers[0], numbers[0] + len(numbers))
    return slice(run.start, run.stop) if numbers == list(run) else np.array(numbers)


def _gather(picks: list[_Pick], column: int, count: int, allocate: Allocate) -> Values:
    parts: list[Any] = [pick.columns[column] for pick in picks]
    forms = {(p.shape[1:], p.dtype) if isinstance(p, np.ndarray) else None for p in parts}
    if len(forms) == 1 and None not in forms:
        out = _room_for(count, parts[0], allocate)
        for part, (_, rows, places) in zip(parts, picks, strict=True):
            out[places] = part[rows]
        return out
    values: list[Any] = [None] * count
    for part, (_, rows, places) in zip(parts, picks, strict=True):
        pairs = np.arange(len(part))[rows].tolist(), np.arange(count)[places].tolist()
        for row, place in zip(*pairs, strict=True):
            values[place] = row_of(part, row)
    return values


def _room_for(count: int, rows: Array, allocate: Allocate) -> Array:
    """Allocate for `count` such rows, with their dimensions in the same order in memory."""
    if rows.flags.c_contiguous:
        return allocate((count, *rows.shape[1:]), rows.dtype)
    axes = sorted(range(1, rows.ndim), key=lambda axis: -rows.strides[axis])
    out = allocate((count, *(rows.shape[axis] for axis in axes)), rows.dtype)
    return out.transpose(np.argsort([0, *axes]))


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
    if isinstance(spec, StepImages) and any(isinstance(value, list) for value in values):
        return list(map(list, values))
    # The default would transpose lists of strings, and so mix up the samples.
    if isinstance(first, bytes | str) or (
        isinstance(first, list) and all(not value or is_text(value) for value in values)
    ):
        return values
    if not all(map(is_plain, values)):
        return default_collate(values)
    arrays = list(map(to_array, values))
    try:
        if spec and spec._stacks and first.ndim and not _is_one_item(arrays, spec):
            return to_torch(spec._batch(arrays, allocate))
        return to_torch(stack(arrays, None, allocate))
    except Misfit as misfit:
        if len({value.dtype for value in values}) > 1 and not spec:
            return default_collate(values)  # It promotes.
        advice = "" if spec else " For plain dicts, Collate(features=...) batches by the specs."
        subject = f': "{_name(path)}"' if path else ""
        raise FeatureError(
            f"Sample {misfit.row} of the batch{subject} {misfit.problem}{advice}"
        ) from None


def _is_one_item(arrays: list[Array], spec: Spec) -> bool:
    """Whether a transform has picked one item of a sequence, which must not be joined up."""
    if not isinstance(spec, VarLen | FeatureList):
        return False
    item: Any = spec._item
    shape = item._shape if isinstance(item, Blob) else getattr(item, "shape", None)
    return shape is not None and all(
        array.ndim == len(shape) and all(map(lambda n, size: n in (None, size), shape, array.shape))
        for array in arrays
    )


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


def _default_collate(samples: Sequence[Any]) -> Any:
    return handoff.for_main_process(collate(samples, handoff.allocator()))


def _refuse_none(samples: Sequence[Any]) -> Any:
    try:
        return torch_compat.collate_without_our_types(samples)
    except TypeError as error:  # PyTorch's own, which others may rely on.
        error.add_note(f"If these samples are from torchrec_io: {_RETURNED_NONE}")
        raise


torch_compat.collate_with(_default_collate, *_DESCRIBED)
torch_compat.collate_with(_refuse_none, NoneType)
