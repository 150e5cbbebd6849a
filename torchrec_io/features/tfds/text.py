"""Specs for TFDS's Text feature, whose bytes need not be UTF-8.

A value is always a `str`. A byte that is not UTF-8 becomes a lone surrogate, as in Python's file
names, so `text.encode(errors="surrogateescape")` gives back exactly what is stored.
"""

from typing import Any

import numpy as np

from ...codec.interface import Column, Misfit
from ..fixed import Fixed
from ..sequences import VarLen
from ..spec import Context, Spec, Stored, derived
from ..values import Values


class Text(Fixed):
    """A `Fixed(str)` that accepts any bytes."""

    def _decode(self, column: Column, context: Context) -> Values:
        try:
            return super()._decode(column, context)
        except Misfit:
            as_bytes = Fixed(bytes, self.shape, default=self.default)
            return _decoded(as_bytes._decode(column, context))  # type: ignore[no-any-return]

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Stored:
        return Fixed(bytes, self.shape)._encode(_encoded(value), siblings)


class Texts(VarLen):
    """A `VarLen(str)` that accepts any bytes."""

    _step = derived(lambda self: as_text(self._item))

    def _decode(self, column: Column, context: Context) -> Values:
        try:
            return super()._decode(column, context)
        except Misfit:
            return _decoded(VarLen(bytes, self.shape)._decode(column, context))  # type: ignore[no-any-return]

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Stored:
        return VarLen(bytes, self.shape)._encode(_encoded(value), siblings)


def as_text(spec: Spec) -> Spec:
    """Let a spec that reads `str` read any bytes. Others are returned as they are."""
    if isinstance(spec, Fixed) and spec.dtype == "str":
        return Text(str, spec.shape, default=spec.default, key=spec.key)
    if isinstance(spec, VarLen) and spec.dtype == "str":
        return Texts(str, spec.shape, key=spec.key)
    return spec


def _decoded(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return list(map(_decoded, value))


def _encoded(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, np.ndarray):
        return _encoded(value.tolist())
    return list(map(_encoded, value)) if isinstance(value, list | tuple) else value
