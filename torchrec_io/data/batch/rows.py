"""Samples that stay in their batch's arrays until someone looks at them."""

import sys
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, Sequence
from copy import deepcopy
from itertools import repeat
from typing import Any, TypeAlias

from ...codec import memory
from ...codec.interface import Allocate
from ...features.decoder import Decoded
from ...features.fields import Field, nest
from ...features.seeds import Seeds
from ...features.values import row_of
from .. import randomness
from ..compat.torch import register_like
from ..transfer.tensors import to_torch
from .bare import is_bare, marked, unmarked

Transform: TypeAlias = Callable[[Any], Any]
Decode: TypeAlias = Callable[[Allocate], Decoded]


class Block:
    """Some samples, decoded together."""

    def __init__(self, count: int, decode: Decode, allocate: Allocate, copies: bool) -> None:
        """With `copies`, a sample has memory of its own, so that keeping it keeps no others."""
        self._count, self._decode, self._copies = count, decode, copies
        self._decoded: Decoded | None = decode(allocate)
        self.fields = self._decoded.fields

    def __len__(self) -> int:
        return self._count

    @property
    def decoded(self) -> Decoded:
        if self._decoded is None:
            self._decoded = self._decode(memory.empty)
        return self._decoded

    def sample(self, row: int) -> Any:
        values = [row_of(column, row) for column in self.decoded.columns]
        if self._copies:
            values = [deepcopy(v) if isinstance(v, list) else _own(v) for v in values]
        return nest(zip([field.path for field in self.fields], map(to_torch, values), strict=True))

    def bare_sample(self, row: int) -> Any:
        return marked(self.sample(row), self.fields)

    def give_away(self) -> Decoded:
        """Let the arrays become a batch. Should a row be wanted later, it is decoded again."""
        decoded, self._decoded = self.decoded, None
        return decoded


def _own(value: Any) -> Any:
    return value.copy("K") if hasattr(value, "copy") else value


class Row(MutableMapping[str, Any]):
    """A sample, which becomes a dict when it is first used."""

    __slots__ = ("block", "data", "fields", "number")

    def __init__(self, source: Any, number: int | None = None) -> None:
        """Take a block's row; or a mapping, since collate functions call `type(sample)(...)`."""
        self.block: Block | None = source  # Until it is used.
        self.fields: list[Field]
        if number is None:
            self.block, self.fields, self.data = None, [], dict(source)
        else:
            self.number, self.fields = number, source.fields

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # For collators that test `isinstance(sample, dict)`. A real subclass would pass too, but
        # C code would then read its storage, and silently find it empty.
        return dict

    def _dict(self) -> dict[str, Any]:
        if self.block is not None:
            self.data, self.block = self.block.sample(self.number), None
        return self.data

    def __getitem__(self, name: str) -> Any:
        return self._dict()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._dict()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._dict())

    def __len__(self) -> int:
        return len(self._dict())

    def __repr__(self) -> str:
        return repr(self._dict())

    def __or__(self, other: Any) -> "Sample":
        return Sample({**self, **other}, self.fields)

    def __ror__(self, other: Any) -> "Sample":
        return Sample({**other, **self}, self.fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._dict(),)

    def copy(self) -> "Sample":
        return Sample(self._dict(), self.fields)


class Sample(dict[str, Any]):
    """A dict that remembers the specs it was read by, so that it is batched by them."""

    __slots__ = ("fields",)

    def __init__(self, items: Any = (), fields: list[Field] | None = None) -> None:
        super().__init__(items)
        self.fields = fields or []

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def with_specs(sample: Any, fields: list[Field]) -> Any:
    if type(sample) is dict:
        return Sample(sample, fields)
    return marked(sample, fields) if is_bare(fields) else sample


def realised(sample: Any) -> Any:
    return sample.copy() if type(sample) is Row else unmarked(sample)


def plain(sample: Any) -> Any:
    return dict(sample) if type(sample) in (Row, Sample) else unmarked(sample)


def release_block(rows: list[Any]) -> None:
    """Make the few rows that someone else holds into dicts, so that they let go of their block."""
    # A weak reference to each would keep the garbage collector busy for a quarter of the time.
    rows.append(object())
    *counts, unheld = map(sys.getrefcount, rows)
    while counts and counts[-1] > unheld:  # The last ones are a batch that is being collected.
        counts.pop()
    if 0 < 8 * (len(counts) - counts.count(unheld)) < len(rows):
        for row, count in zip(rows, counts, strict=False):
            if count > unheld:
                row._dict()


class Rows(MutableSequence[Any]):
    """A list of a block's rows, which makes them only as they are asked for."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._row = Block.bare_sample if is_bare(block.fields) else Row
        self._first = self._row(block, 0)  # All that `default_collate` looks at.
        self._list: list[Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list  # As for `Row`.

    def whole_block(self) -> Block | None:
        """Return the block, if this is still exactly its rows."""
        is_touched = type(self._first) is Row and self._first.block is None
        return self._block if self._list is None and not is_touched else None

    def _all(self) -> list[Any]:
        if self._list is None:
            others = map(self._row, repeat(self._block), range(1, len(self._block)))
            self._list = [self._first, *others]
        return self._list

    def __len__(self) -> int:
        return len(self._block if self._list is None else self._list)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 and self._list is None else self._all()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._all()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._all()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all())

    def __add__(self, other: Any) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Any) -> list[Any]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self._all())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._all(),)

    def __mul__(self, times: int) -> list[Any]:
        return self._all() * times

    def copy(self) -> list[Any]:
        return list(self)

    def insert(self, index: int, value: Any) -> None:
        self._all().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._all().sort(**options)


class Lazy(Sequence[Any]):
    """Samples that are each made when they are asked for, which is once."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make, self._count = make, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self.make(range(self._count)[row])


def made(samples: Sequence[Any]) -> Sequence[Any]:
    """Return samples as a `collate_fn` expects them."""
    return [samples.make(i) for i in range(len(samples))] if type(samples) is Lazy else samples


def samples_of(
    count: int,
    decode: Decode,
    seeds: Seeds,
    allocate: Allocate,
    transform: Transform | None,
    copies: bool = False,
) -> Sequence[Any]:
    """Decode now. Without a transform, the samples can become a batch without ever being made."""
    if not count:
        return []
    if transform is None:
        return Rows(Block(count, decode, allocate, copies))
    block = Block(count, decode, memory.empty, copies)

    def make(row: int) -> Any:
        sample = apply(transform, "transform", block.sample(row), seeds, row, block.decoded.records)
        return with_specs(sample, block.fields)

    return Lazy(make, count)


def apply(function: Transform, purpose: str, sample: Any, seeds: Seeds, row: int, of: Any) -> Any:
    """Call a user's function on a sample. If it fails, a note names the record in `of`."""
    try:
        return randomness.call(function, seeds, row, purpose, sample)
    except Exception as error:
        error.add_note(f"The {purpose} raised this for {of.place(row)}.")
        raise


register_like(Row, dict)
register_like(Sample, dict)
register_like(Rows, list)
