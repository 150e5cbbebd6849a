"""Samples that are one bare value, and remember the spec that they are batched by.

A stock DataLoader chooses how to batch by the type of the first sample, so that type must be ours.
"""

import copy
from typing import Any

import torch

from ...features.fields import Field
from ...features.lists import is_text
from ..compat.torch import register_like
from ..transfer.tensors import is_plain


class BareTensor(torch.Tensor):
    """As with a Parameter, whatever is computed from it is a plain tensor."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    fields: list[Field]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(unmarked(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked, (unmarked(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(unmarked(self), memo)


class BareStrings(list[Any]):
    """A tensor of strings. The default would transpose such lists, and so mix up the samples."""

    fields: list[Field]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


BARE = (BareTensor, BareStrings)


def is_bare(fields: list[Field]) -> bool:
    return len(fields) == 1 and not fields[0].path


def marked(value: Any, fields: list[Field]) -> Any:
    if is_plain(value):
        value = value.as_subclass(BareTensor)
    elif type(value) is list and (not value or is_text(value)):
        value = BareStrings(value)
    else:
        return value
    value.fields = fields
    return value


def unmarked(value: Any) -> Any:
    if type(value) is BareTensor:
        return value.as_subclass(torch.Tensor)
    return list(value) if type(value) is BareStrings else value


register_like(BareStrings, list)
