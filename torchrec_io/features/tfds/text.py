"""Specs for TFDS's Text feature, whose bytes need not be UTF-8.

A value is always a `str`. A byte that is not UTF-8 becomes a lone surrogate, as in Python's file
names, so `text.encode(errors="surrogateescape")` gives back exactly what is stored.
"""

from ..fixed import Fixed
from ..sequences import VarLen
from ..spec import Spec, derived


class Text(Fixed):
    """A `Fixed(str)` that accepts any bytes."""

    _errors = "surrogateescape"


class Texts(VarLen):
    """A `VarLen(str)` that accepts any bytes."""

    _errors = "surrogateescape"
    _step = derived(lambda self: as_text(self._item))


def as_text(spec: Spec) -> Spec:
    """Let a spec that reads `str` read any bytes. Others are returned as they are."""
    if isinstance(spec, Fixed) and spec.dtype == "str":
        return Text(str, spec.shape, default=spec.default, key=spec.key)
    if isinstance(spec, VarLen) and spec.dtype == "str":
        return Texts(str, spec.shape, key=spec.key)
    return spec
