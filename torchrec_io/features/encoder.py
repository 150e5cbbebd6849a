"""Encodes a sample as an Example or a SequenceExample."""

import math
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from .. import codec
from ..codec.interface import Rule
from . import dtypes, lists, wire
from .fields import Field, flatten, is_optional
from .fixed import Fixed
from .origin import Origin
from .sequences import VarLen
from .spec import Features, Spec, Stored


class EncodeError(Exception):
    """A sample cannot be written. The arguments are the part that is at fault, and the reason."""


class Encoder:
    """Encodes samples by specs or, without them, by each value's type.

    The engine encodes a flat dict of independent features in one call. All else is done in Python.
    """

    def __init__(self, features: Features | None) -> None:
        self._try_encode = codec.active().try_encode
        fields = {field.name: field for field in flatten(features or {})}
        self._origins = {name for name in fields if isinstance(fields[name].spec, Origin)}
        stored = {name: fields[name] for name in fields if name not in self._origins}
        self._fields = None if features is None else stored
        # Given one name, itemgetter would return no tuple.
        only = next(iter(stored), "")
        self._pick = itemgetter(*stored) if len(stored) > 1 else lambda sample: (sample[only],)
        self._keys = tuple(field.key for field in stored.values())
        self._specs = [field.spec for field in stored.values()]
        self._rules = np.array(list(map(_rule, self._specs)), np.int64).tobytes()
        # Whether each field is one feature of an Example, and has nothing to do with the others.
        self._is_simple = len(set(self._keys)) == len(stored) and not any(
            spec._siblings or spec._is_list for spec in self._specs
        )

    def encode(self, sample: Mapping[str, Any]) -> bytes:
        if self._fields is None:
            keys, values = tuple(sample), tuple(sample.values())
        elif self._is_simple and type(sample) is dict and len(sample) == len(self._keys):
            try:
                keys, values = self._keys, self._pick(sample)
            except KeyError:
                return self._encode_declined(sample)
        else:
            return self._encode_declined(sample)
        try:
            payload = self._try_encode(keys, values, self._rules, self._feature)
        except (ValueError, OverflowError):
            payload = None
        return payload or self._encode_declined(sample)

    def _encode_declined(self, sample: Mapping[str, Any]) -> bytes:
        """Encode what the engine declined: again once it is flat, or else feature by feature."""
        leaves: dict[str, Any] = {}
        for name, value in _leaves(sample):
            if leaves.setdefault(name, value) is not value:
                raise EncodeError(f'feature "{name}"', "the sample has it both nested and flat")
        for name in self._origins:
            leaves.pop(name, None)
        is_unchanged = type(sample) is dict and leaves.keys() == sample.keys()
        return self._encode_in_python(leaves) if is_unchanged else self.encode(leaves)

    def _feature(self, position: int, value: Any) -> bytes:
        """Encode one value for the engine. A ValueError makes it decline the sample."""
        # An iterator could not be read again, should another value turn out to be unusual.
        if value is None or isinstance(value, Mapping | Iterator):
            raise ValueError
        if self._fields is None:
            return wire.feature(_by_type(value))
        return wire.feature(self._specs[position]._encode(value, {}))

    def _encode_in_python(self, sample: dict[str, Any]) -> bytes:
        name = ""
        try:
            if self._fields is None:
                plain = {}
                for name, value in sample.items():
                    plain[name] = _by_type(value)
                return wire.example(plain, {})
            features: dict[str, Any] = {}
            steps: dict[str, Any] = {}
            needed: dict[str, Stored] = {}
            for name, field in self._fields.items():
                if (value := sample.get(name)) is not None:
                    dims: dict[str, list[int]] = {}
                    stored = field.spec._encode(value, dims)
                    _put(steps if field.spec._is_list else features, field.key, stored)
                    for dim, sizes in dims.items():
                        _put(needed, _sibling_key(field, dim, sample), np.array(sizes, np.int64))
            for name, stored in needed.items():
                if name in self._fields and self._fields[name].key == name:
                    self._fields[name].spec._encode(stored, {})  # Its own spec must read it too.
                elif name in sample and name not in self._fields:
                    _put(features, name, _by_type(sample[name]))
                _put(features, name, stored)
            for name in sample:
                if name not in self._fields and name not in needed:
                    raise ValueError(f"it is not among the features: {', '.join(self._fields)}")
            for name, field in self._fields.items():  # noqa: B007
                if field.key not in features and field.key not in steps and not is_optional(field):
                    raise ValueError("the sample lacks it, and its spec has no default")
            return wire.example(features, steps)
        except (ValueError, OverflowError) as error:
            raise EncodeError(f'feature "{name}"', error) from None


def _rule(spec: Spec) -> Rule:
    """Return which values the engine may encode by itself. An empty rule allows none."""
    if not isinstance(spec, Fixed | VarLen) or isinstance(spec.dtype, Spec):
        return Rule()
    low, high = 0, 1
    if "int" in spec.dtype:
        low, high = np.iinfo(spec.dtype).min, min(np.iinfo(spec.dtype).max, 2**63 - 1)
    elif "float" in spec.dtype and spec.dtype != "float32":
        return Rule()
    size, is_fixed = math.prod(spec.shape), isinstance(spec, Fixed)
    return Rule(spec._kind, low, high, size, is_fixed, is_text=spec.dtype == "str")


def _leaves(sample: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in sample.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _by_type(value: Any) -> Stored | None:
    if value is None or (isinstance(value, list | tuple) and not value):
        return None  # Nothing says what kind it would be.
    if lists.is_text(value):
        return lists.write(value, "bytes")[0]
    array = dtypes.as_array(value)
    is_float = array.dtype.kind == "f" or array.dtype == dtypes.BFLOAT16
    return lists.write(array, "float32" if is_float else "int64")[0]


def _put(features: dict[str, Any], key: str, stored: Any) -> None:
    earlier = features.setdefault(key, stored)
    if earlier is not stored and not (
        np.array_equal(earlier, stored) if isinstance(stored, np.ndarray) else earlier == stored
    ):
        raise ValueError(f'"{key}" would be both {earlier!s:.40} and {stored!s:.40}')


def _sibling_key(field: Field, dim: str, sample: dict[str, Any]) -> str:
    keys = field.siblings[dim]
    return next((key for key in keys if key in sample), keys[-1] if "/" in dim else keys[0])
