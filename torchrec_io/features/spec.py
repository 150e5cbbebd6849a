"""The base class of feature specs, and checks of the arguments that they share."""

import dataclasses
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ..codec.images import View
from ..codec.interface import Allocate, Array, Column, Kind
from . import dtypes
from .seeds import Seeds
from .values import Values, rows_of, stack

Features: TypeAlias = Mapping[str, "Spec | Features"]
Stored: TypeAlias = Array | list[bytes]
"""The values of one Feature message."""
_T = TypeVar("_T")


class Context(NamedTuple):
    """What a spec needs to decode, besides its own column."""

    allocate: Allocate
    seeds: Seeds
    """Each record's random seed."""
    owners: Array
    """The record that each row belongs to. A row may be a step, or one value of several."""
    sibling: Callable[[str], Column] = dict[str, Column]().__getitem__
    """Returns the column of one of the spec's `_siblings`. A bare value has none."""
    view: View | None = None
    """The images that the spec holds or follows, if they were decoded along with others."""
    others: Sequence[Column] = ()
    """The columns of the spec's `_keys`, after the first."""


def first_filled(candidates: list[Column]) -> Column:
    """Return the first column that has values, of the keys that a sibling's name may mean."""
    return next((column for column in candidates if len(column.values)), candidates[0])


def derived(getter: Callable[[Any], _T]) -> _T:
    """Return a read-only property, typed so that it may override a class attribute."""
    return cast(_T, property(getter))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Spec(ABC):
    """How one feature is stored, and what it becomes.

    Underscored members are for the rest of this package, and are not public API. A subclass
    overrides a class attribute with a constant or a `derived` one. An annotation without ClassVar
    would make it a field.
    """

    key: str | None = None

    _kind: ClassVar[Kind]
    _stacks: ClassVar[bool]
    """Whether a sample is an array that can be joined with others."""
    _is_dense = derived(lambda self: self._stacks)
    """Whether samples of one shape batch as they would without a spec: not as a `Ragged`."""
    _is_list = False
    """Whether the spec reads a SequenceExample's feature list."""
    _errors = "strict"
    """How a `str` takes bytes that are not UTF-8, as for `bytes.decode`."""
    _buckets = 0
    """The number of buckets into which the parser may hash the values, or 0."""
    _form: ClassVar[tuple[np.dtype[Any], tuple[int, ...]] | None] = None
    """A sample's dtype and shape, if its stored values are that array byte for byte."""
    _prefix = b""
    """The bytes that are stored in front of an array of that `_form`."""
    _siblings: ClassVar[tuple[str, ...]] = ()
    """The names of other integer features that decoding needs, such as a stored shape."""
    _image: ClassVar[Any] = None
    """The `Image` that the feature holds, at any depth."""
    _is_image = derived(lambda self: self._image is not None)
    _follows: ClassVar[str | None] = None
    """The name of the image whose crop, resize and flip the spec needs."""
    _keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a spec that reads several lists side by side."""
    _is_stored = True
    """Whether the spec reads anything from the record."""
    _is_encoded = False
    """Whether the stored bytes hold a format, such as JPEG, that decoding can find damaged."""
    _is_media = False
    """Whether decoding is costly or random, so that `Steps` does it only for what a sample has."""
    _is_placeholder = False
    """Whether the spec stands in for one that nobody gave, so that `Collate` may replace it."""
    _is_sequence = False
    """Whether a sample is any number of items, which `Steps` can take as steps."""
    _is_ragged = derived(lambda self: self._is_sequence)
    """Whether a sample's first dimension varies, so that several do not simply stack."""
    _step: ClassVar["Spec | None"] = None
    """The spec of one step of a sequence, or None if it can only be decoded whole."""
    _step_width = 1
    """How many stored values, or steps of a feature list, make one step of a sequence."""

    def __post_init__(self) -> None:
        if not (self.key is None or isinstance(self.key, str) or self._keys):
            raise TypeError(f"key must be a string, not {self.key!r}.")
        if self.key is not None and not self._is_stored:
            name = type(self).__name__
            raise TypeError(f"{name} reads nothing from the record, so it takes no key.")

    @property
    def _dtype(self) -> str | None:
        """The dtype of a sample, if the spec fixes it as a number."""
        dtype = getattr(self, "dtype", None)
        return dtype if isinstance(dtype, str) and dtype in dtypes.DTYPES else None

    @property
    def _shape(self) -> tuple[int | None, ...] | None:
        """The shape of a sample, or of one item of a `VarLen`, as far as the spec fixes it."""
        return getattr(self, "shape", None)

    def _fixed_form(self) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
        """Return the dtype and shape that every record must give, if the spec fixes both."""
        shape: Any = self._shape
        is_required = getattr(self, "default", None) is None
        if not (self._stacks and is_required and shape is not None and all(shape)):
            return None
        # A stored bool may be any byte, so it needs a step of its own.
        return None if self._dtype in (None, "bool") else (dtypes.DTYPES[str(self._dtype)], shape)

    @abstractmethod
    def _decode(self, column: Column, context: Context) -> Values:
        """Return a sample for each row, or raise `Misfit`."""

    def _batch(self, values: Values, allocate: Allocate) -> Values:
        """Put samples into the form that this spec promises for a batch, or raise `Misfit`."""
        return stack(values, None, allocate) if self._stacks else rows_of(values)

    def _allocator(self, allocate: Allocate) -> Allocate:
        """Wrap `allocate`, so that arrays of samples get the strides that this spec promises."""
        return allocate

    def _laid_out(self, values: Values, allocate: Allocate) -> Values:
        """Return samples with the strides that this spec promises, copying any that lack them."""
        return values

    def _no_items(self) -> Array:
        """Return an array of zero samples."""
        shape = [dim or 0 for dim in self._shape or ()]
        return np.empty((0, *shape), dtypes.DTYPES[self._dtype or "float32"])

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> Any:
        """Return a sample as `Stored` values, or a list of them for steps, or raise ValueError.

        Adds to `siblings` the dimensions that must be stored beside the value to read it back.
        Of the stored specs, only TFDS's own layouts do not override this.
        """
        raise ValueError("a TFDS layout cannot be written")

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
                bare = field.name in ("dtype", "spec", "mode", "image", "decode")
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


def fits(shape: tuple[int, ...], wanted: tuple[int | None, ...] | None) -> bool:
    """Whether a shape is as wanted, where None stands for any size or, alone, any shape."""
    pairs = zip(shape, wanted or (), strict=False)
    return wanted is None or (len(shape) == len(wanted) and all(w in (None, n) for n, w in pairs))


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
    """Return `pad` as a Python number, or raise ValueError unless it fits `dtype`."""
    if pad is None:
        return None
    if isinstance(pad := frozen(pad), tuple | bytes | str):
        raise ValueError(f"pad must be one number, not {pad!r}.")
    if dtype is not None:
        dtypes.argument("pad", pad, dtype)
    return pad


def check_default(spec: Any) -> None:
    """Raise ValueError if a spec has a default that does not fit it."""
    try:
        if spec.default is not None:
            spec._default()
    except ValueError as error:
        raise ValueError(f"Bad default for {spec!r}: {str(error).rstrip('.')}.") from None
