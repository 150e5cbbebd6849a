"""Samples that stay in their batch's arrays until someone looks at them."""

import functools
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from itertools import repeat
from typing import Any, TypeAlias

import torch

from ...codec import memory
from ...codec.interface import Allocate
from ...features.decoder import Decoded, Decoder
from ...features.fields import Field, nest
from ...features.values import row_of
from ...records.batch import Records
from ..transfer.tensors import register_like, to_torch

Transform: TypeAlias = Callable[[Any], Any]


class Block:
    """Some records, decoded together."""

    def __init__(self, records: Records, decoder: Decoder, allocate: Allocate) -> None:
        self._records, self._decoder = records, decoder
        self._keys = functools.cache(
            lambda: torch.randint(2**62, (len(records),), device="cpu").numpy().view("uint64")
        )
        self._decoded: Decoded | None = decoder.decode(records, allocate, self._keys)
        self.fields = self._decoded.fields

    def __len__(self) -> int:
        return len(self._records)

    @property
    def decoded(self) -> Decoded:
        if self._decoded is None:
            self._decoded = self._decoder.decode(self._records, memory.empty, self._keys)
        return self._decoded

    def sample(self, row: int) -> dict[str, Any]:
        pairs = zip(self.fields, self.decoded.columns, strict=True)
        return nest((field.path, to_torch(row_of(values, row))) for field, values in pairs)

    def batch(self, allocate: Allocate) -> dict[str, Any]:
        """Give the arrays away as a batch. Should a row be wanted later, it is decoded again."""
        decoded, self._decoded = self.decoded, None
        pairs = zip(self.fields, decoded.batched(allocate), strict=True)
        return nest([(field.path, to_torch(values)) for field, values in pairs])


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
    return Sample(sample, fields) if type(sample) is dict else sample


class Rows(MutableSequence[Any]):
    """A list of a block's rows, which makes them only as they are asked for."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._first = Row(block, 0)  # All that `default_collate` looks at.
        self._list: list[Any] | None = None

    def whole_block(self) -> Block | None:
        """Return the block, if this is still exactly its rows."""
        return self._first.block if self._list is None else None

    def _all(self) -> list[Any]:
        if self._list is None:
            others = map(Row, repeat(self._block), range(1, len(self._block)))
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


register_like(Row, dict)
register_like(Sample, dict)
register_like(Rows, list)
