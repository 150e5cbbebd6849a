"""What all feature specs share."""

import dataclasses
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..codec.interface import Allocate, Array, Column, Kind
from . import dtypes
from .seeds import Seeds
from .values import Values

Features: TypeAlias = Mapping[str, "Spec | Features"]
Stored: TypeAlias = Array | list[bytes]
"""The values of one Feature message."""


class Context(NamedTuple):
    """What a spec needs to decode, besides its own column."""

    allocate: Allocate
    sibling: Callable[[str], Column]
    seeds: Seeds
    """Each record's random key."""
    owners: Array | None = None
    """The record that each row belongs to, where rows are not records."""


def first_filled(candidates: list[Column]) -> Column:
    """Choose among the keys that a sibling's name may stand for."""
    return next((column for column in candidates if len(column.values)), candidates[0])


def no_sibling(name: str) -> Column:
    """Serves as `Context.sibling` for a value that lies in no Example."""
    raise KeyError(name)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Spec(ABC):
    """How one feature is stored, and what it becomes.

    The methods are for this package: their underscores keep them out of a spec's public face.
    """

    key: str | None = None

    def __post_init__(self) -> None:
        if self.key is not None and not isinstance(self.key, str):
            raise TypeError(f"key must be a string, not {self.key!r}.")

    @property
    @abstractmethod
    def _kind(self) -> Kind: ...

    @property
    def _is_list(self) -> bool:
        """Whether it reads a SequenceExample's feature list."""
        return False

    @property
    def _prefix(self) -> bytes:
        """What each bytes value is expected to begin with. Its column may come without that."""
        return b""

    @property
    def _buckets(self) -> int:
        """Unless 0, its column may come already hashed into this many."""
        return 0

    @property
    def _siblings(self) -> tuple[str, ...]:
        """The integer features that decoding needs."""
        return ()

    @property
    @abstractmethod
    def _stacks(self) -> bool:
        """Whether a sample is an array that can be joined with others."""

    @property
    def _is_dense(self) -> bool:
        """Whether samples of one shape batch as they would without a spec: not as a `Ragged`."""
        return self._stacks

    @property
    def _is_image(self) -> bool:
        """Whether it holds encoded images, at any depth."""
        return False

    @property
    def _is_encoded(self) -> bool:
        """Whether its bytes hold a format, such as JPEG, that decoding can find damaged."""
        return False

    @abstractmethod
    def _decode(self, column: Column, context: Context) -> Values:
        """Return a sample for each row, or raise `Misfit`."""

    @abstractmethod
    def _batch(self, values: Values, allocate: Allocate) -> Values:
        """Put samples into the form that this spec promises for a batch, or raise `Misfit`."""

    @abstractmethod
    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Any:
        """Return a sample as `Stored` values, or a list of them for steps, or raise ValueError.

        Adds to `siblings` what it will need to find there when it is read.
        """

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return self._source("")

    def _source(self, prefix: str) -> str:
        """Return Python that makes this spec, with `prefix` in front of each class name."""
        arguments = []
        for field in sorted(dataclasses.fields(self), key=lambda f: (f.kw_only, f.name == "key")):
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING or _literal(value) != _literal(field.default):
                bare = field.name in ("dtype", "spec", "mode")
                text = value._source(prefix) if isinstance(value, Spec) else _literal(value)
                if field.name == "dtype" and value in ("bytes", "str"):
                    text = value
                arguments.append(text if bare else f"{field.name}={text}")
        return f"{prefix}{type(self).__name__}({', '.join(arguments)})"

    # By repr, so that a default of NaN equals itself.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        items = ", ".join(map(_literal, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    return repr(value)


def frozen(value: Any) -> Any:
    """Turn an array, a tensor or lists into nested tuples of plain Python values."""
    if value is None or isinstance(value, bytes | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    plain = dtypes.numbers(dtypes.as_array(value)).tolist()
    return tuple(map(frozen, plain)) if isinstance(plain, list) else plain


def is_positive(dim: object) -> bool:
    return isinstance(dim, int) and dim > 0


def as_shape(shape: Any, allowed: Callable[[Any], bool], rule: str) -> tuple[Any, ...]:
    """Return a shape as a tuple whose dimensions are all `allowed`. `rule` says which those are."""
    dims = tuple(shape) if np.iterable(shape) and not isinstance(shape, str) else (shape,)
    dims = tuple(operator.index(dim) if hasattr(dim, "__index__") else dim for dim in dims)
    if not all(map(allowed, dims)):
        raise ValueError(f"Bad shape {shape!r}: {rule}.")
    return dims


def checked_pad(pad: Any, dtype: str | None) -> Any:
    if pad is None:
        return None
    if isinstance(pad := frozen(pad), tuple | bytes | str):
        raise ValueError(f"pad must be one number, not {pad!r}.")
    if dtype is not None:
        try:
            dtypes.exactly(pad, dtypes.DTYPES[dtype])
        except ValueError as error:
            raise ValueError(f"Bad pad: {error}.") from None
    return pad
