"""Samples as the user's code gets them. They stay in their columns until someone looks at them.

A stock DataLoader chooses how to batch by the type of the first sample, so each type here
remembers the specs that it is batched by.
"""

import sys
from collections import UserList
from collections.abc import Callable, Iterator, MutableMapping
from copy import deepcopy
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate
from ...features.columns import Columns, Picks
from ...features.decoder import PAYLOADS
from ...features.fields import Schema, nest
from ...features.lists import is_text
from ...features.values import row_of
from ..compat.torch import StandIn, TensorStandIn, is_unedited
from ..transfer.tensors import plain_arrays, to_torch
from ..transfer.workers import allocator

WIDE = 32
"""A sample with more keys than this stays lazy even in a transform or a filter."""

_NO_SPECS = Schema([])


class BareTensor(TensorStandIn):
    """A tensor that remembers its spec."""

    schema: Schema


class BareStrings(StandIn, list[Any], plain=list):
    """Lists of strings that remember their spec. `default_collate` would transpose plain ones."""

    schema: Schema


class Block:
    """Some samples, decoded together into columns. `block[row]` is a lazy sample."""

    def __init__(
        self, count: int, decode: Callable[[Allocate], Columns], allocate: Allocate, copies: bool
    ) -> None:
        """With `copies`, a sample has memory of its own, so that keeping it keeps no others."""
        self._count, self._decode, self.copies = count, decode, copies
        self._columns: Columns | None = decode(allocate)
        self.schema = self._columns.schema

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Any:
        return with_spec(self.sample(row), self.schema) if self.schema.is_bare else Row(self, row)

    @property
    def columns(self) -> Columns:
        if self._columns is None:
            self._columns = self._decode(memory.empty)
        return self._columns

    def give_away(self) -> Columns:
        """Let the columns become a batch. Should a row be wanted later, it is decoded again."""
        columns, self._columns = self.columns, None
        return columns

    def sample(self, row: int) -> Any:
        """Materialise a whole sample."""
        return self.schema.nest(self._cell(column, row) for column in self.columns.values)

    def value(self, row: int, name: str) -> Any:
        """Materialise one key of a sample, which may be a group of features."""
        values, paths = self.columns.values, self.schema.paths
        return nest((paths[i][1:], self._cell(values[i], row)) for i in self.schema.names[name])

    def _cell(self, column: Any, row: int) -> Any:
        value = row_of(column, row)
        if self.copies:
            value = value.copy("K") if isinstance(value, np.ndarray) else deepcopy(value)
        return to_torch(value)


class Row(StandIn, MutableMapping[str, Any], plain=dict):
    """A sample that acts as a dict, and materialises each value when it is first used.

    Attributes:
        names: Its keys, in order. Rows share this dict, so it is replaced and never edited.
        loaded: The values that have been read or set. All others are still in `block`.
    """

    __slots__ = ("block", "loaded", "names", "number", "schema")
    # For collators that test `isinstance(sample, dict)`. A real subclass would pass too, but C code
    # would then read its storage, and silently find it empty.
    __class__ = dict  # type: ignore[assignment]

    def __init__(self, source: Any, number: int | None = None) -> None:
        """Take a block's row; or a mapping, since collate functions call `type(sample)(...)`."""
        self.block: Block | None
        self.names: dict[str, Any]
        self.loaded: dict[str, Any]
        if number is None:
            self.block, self.number, self.schema = None, 0, _NO_SPECS
            self.loaded, self.names = dict(source), dict.fromkeys(source)
        else:
            self.block, self.number, self.schema = source, number, source.schema
            self.loaded, self.names = {}, source.schema.names

    def __getitem__(self, name: str) -> Any:
        if name not in self.loaded:
            if self.block is None or name not in self.names:
                raise KeyError(name)
            self.loaded[name] = self.block.value(self.number, name)
        return self.loaded[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self.names:
            self.names = {**self.names, name: None}
        self.loaded[name] = value

    def __delitem__(self, name: str) -> None:
        self.names = dict(self.names)
        del self.names[name]
        self.loaded.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return repr(dict(self))

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def popitem(self) -> tuple[str, Any]:
        name, _ = dict(self.names).popitem()  # The last, as for a dict.
        return name, self.pop(name)

    def __ior__(self, other: Any) -> "Row":
        self.update(other)
        return self

    def __or__(self, other: Any) -> Any:
        return self.copy().__ior__(other)

    def __ror__(self, other: Any) -> "Sample":
        return Sample({**other, **self}, self.schema)

    def copy(self) -> "Row | Sample":
        if self.block is None or len(self) <= WIDE:
            return Sample(self, self.schema)
        clone = Row(self.block, self.number)
        clone.names, clone.loaded = self.names, dict(self.loaded)
        return clone


class Sample(StandIn, dict[str, Any], plain=dict):
    """A dict that remembers the specs it was read by, so that it is batched by them."""

    __slots__ = ("schema",)

    def __init__(self, items: Any = (), schema: Schema = _NO_SPECS) -> None:
        super().__init__(items)
        self.schema = schema


def with_spec(sample: Any, schema: Schema) -> Any:
    """Return a dict or a bare value in a form that remembers its specs."""
    if schema is PAYLOADS:
        return sample
    if type(sample) is dict:
        return Sample(sample, schema)
    if schema.is_bare and plain_arrays([sample]):
        sample = sample.as_subclass(BareTensor)
    elif schema.is_bare and type(sample) is list and (not sample or is_text(sample)):
        sample = BareStrings(sample)
    else:
        return sample
    sample.schema = schema
    return sample


def without_spec(sample: Any) -> Any:
    """Return a sample as a plain dict or a plain bare value."""
    if type(sample) is BareTensor:
        return sample.plain()
    return sample.plain(sample) if type(sample) in (Sample, Row, BareStrings) else sample


def as_sample(sample: Any) -> Any:
    """Materialise a lazy row. A dict still remembers its specs."""
    if type(sample) is Row:
        return Sample(sample, sample.schema)
    return sample if type(sample) is Sample else without_spec(sample)


def release_block(rows: list[Any]) -> None:
    """Materialise the few rows that someone else holds, so that they let go of their block."""
    # A weak reference to each would keep the garbage collector busy for a quarter of the time.
    rows.append(object())
    *counts, unheld = map(sys.getrefcount, rows)
    while counts and counts[-1] > unheld:  # The last ones are a batch that is being collected.
        counts.pop()
    if 0 < 8 * (len(counts) - counts.count(unheld)) < len(rows):
        for row, count in zip(rows, counts, strict=False):
            if count > unheld:
                row.loaded, row.block = dict(row), None


class Rows(StandIn, UserList[Any], plain=list):
    """A list of a block's rows, which is only built if more than the first is asked for."""

    # As for `Row`. It also has `+`, `*` and slices give real lists.
    __class__ = list  # type: ignore[assignment]

    def __init__(self, block: Block) -> None:
        self._block = block
        self._first = Row(block, 0)  # All that `default_collate` looks at.
        self._list: list[Any] | None = None

    @property
    def data(self) -> list[Any]:
        if self._list is None:
            self._list = [self._first, *map(Row, repeat(self._block), range(1, len(self._block)))]
        return self._list

    @data.setter
    def data(self, rows: list[Any]) -> None:
        self._list = rows

    def give_away(self) -> Columns | None:
        """Let the block's columns become a batch, if this is still exactly its rows."""
        is_touched = self._first.loaded or self._first.names is not self._block.schema.names
        return self._block.give_away() if self._list is None and not is_touched else None

    def __len__(self) -> int:
        return len(self._block if self._list is None else self._list)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and self._list is None else self.data[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    __copy__ = UserList.copy


class BareRows(StandIn, list[Any], plain=list):
    """A block's bare values, in a real list: `torch.stack` and its like take nothing else."""

    def __init__(self, block: Block) -> None:
        super().__init__(map(block.__getitem__, range(len(block))))
        self._block, self._made = block, tuple(self)

    def give_away(self) -> Columns | None:
        """Return a copy of the block's columns, if this is still exactly its tensors."""
        if len(self) != len(self._made) or not all(map(is_, self, self._made)):
            return None
        if not all(map(is_unedited, self)):
            return None
        rows = np.arange(len(self))
        return Columns.join([self._block.columns], Picks(np.zeros_like(rows), rows), allocator())
