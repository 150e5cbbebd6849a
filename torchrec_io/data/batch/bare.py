"""Samples that are one bare value, and remember the spec that they are batched by.

A stock DataLoader chooses how to batch by the type of the first sample, so that type must be ours.
"""

import copy
from typing import Any

import torch

from ...features.fields import Schema
from ...features.lists import is_text
from ..compat.torch import register_like
from ..transfer.tensors import plain_arrays


class BareTensor(torch.Tensor):
    """A tensor that remembers its spec. Whatever is computed from it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    schema: Schema

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(without_spec(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return without_spec, (without_spec(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(without_spec(self), memo)


class BareStrings(list[Any]):
    """Lists of strings that remember their spec. `default_collate` would transpose plain ones."""

    schema: Schema

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


BARE = (BareTensor, BareStrings)


def bare_with_spec(value: Any, schema: Schema) -> Any:
    if plain_arrays([value]):
        value = value.as_subclass(BareTensor)
    elif type(value) is list and (not value or is_text(value)):
        value = BareStrings(value)
    else:
        return value
    value.schema = schema
    return value


def without_spec(value: Any) -> Any:
    if type(value) is BareTensor:
        return value.as_subclass(torch.Tensor)
    return list(value) if type(value) is BareStrings else value


register_like(BareStrings, list)
