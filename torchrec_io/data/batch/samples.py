"""What a job returns: a block of columns or, where code has to run for each, lazy samples."""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ...features.columns import Columns, Picks
from ...features.decoder import PAYLOADS
from ...features.seeds import Seeds
from .. import randomness
from ..compat.torch import with_plain_containers
from .rows import WIDE, BareRows, Block, Row, Rows, with_spec

Transform: TypeAlias = Callable[[Any], Any]


class Lazy:
    """Samples that are each made when they are asked for. Ask for each only once."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self.make, self._count = make, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Any:
        return self.make(row)


Samples: TypeAlias = Block | Lazy | Sequence[Any]


def as_list(samples: Samples) -> Sequence[Any]:
    """Return samples as a `collate_fn` expects them."""
    if isinstance(samples, Block) and samples.schema is PAYLOADS:
        return list(samples.columns.values[0])  # type: ignore[arg-type]
    if isinstance(samples, Block):
        return BareRows(samples) if samples.schema.is_bare else Rows(samples)
    if isinstance(samples, Lazy):
        return list(map(samples.make, range(len(samples))))
    return samples


def decoded(
    decode: Callable[[Any, Seeds, Allocate], Columns],
    selection: Sized,
    seeds: Seeds,
    allocate: Allocate,
    transform: Transform | None,
    copies: bool = False,
) -> Samples:
    """Decode some indices or records now. Each sample is transformed when it is asked for."""
    if not (count := len(selection)):
        return []
    allocate = allocate if transform is None else memory.empty
    block = Block(count, partial(decode, selection, seeds), allocate, copies)
    return transformed(block, transform, seeds)


def transformed(block: Block, transform: Transform | None, seeds: Seeds) -> Samples:
    if transform is None:
        return block

    def make(row: int) -> Any:
        sample = call_on_row(transform, "transform", block, seeds, row)
        if len(block.schema.names) > WIDE and type(sample) is not Row:
            sample = with_plain_containers(sample)  # It may hold the row, as `(row, label)` does.
        return with_spec(sample, block.schema)

    return Lazy(make, len(block))


def call_on_row(function: Transform, purpose: str, block: Block, seeds: Seeds, row: int) -> Any:
    """Call a user's function on one sample. If it fails, a note names the record."""
    try:
        # It gets a real dict, unless that would be slow.
        sample = Row(block, row) if len(block.schema.names) > WIDE else block.sample(row)
        return randomness.call(function, seeds, row, purpose, sample)
    except Exception as error:
        error.add_note(f"The {purpose} raised this for {block.columns.record(row).place(0)}.")
        raise


def pick(parts: list[Samples], picks: Picks, allocate: Allocate) -> Samples:
    """Return a choice of samples from several parts: as one block, if their columns can join."""
    count, blocks = len(picks.rows), [part for part in parts if isinstance(part, Block)]
    if len(blocks) == len(parts) and all(blocks[0].schema.matches(b.schema) for b in blocks):
        join = partial(Columns.join, [block.columns for block in blocks], picks)
        return Block(count, join, allocate, any(block.copies for block in blocks))
    owners, rows = picks.parts.tolist(), picks.rows.tolist()
    return Lazy(lambda i: parts[owners[i]][rows[i]], count)


def interleave(
    members: Array, read: Callable[[int, Array, Allocate], Samples], allocate: Allocate
) -> Samples:
    """Return samples of which the i-th is the next one of the member `members[i]`.

    `read(member, places, allocate)` returns all of one member's, which go to those places.
    """
    present, parts = np.unique(members, return_inverse=True)
    if len(present) == 1:
        return read(int(present[0]), np.arange(len(members)), allocate)
    samples, rows = [], np.empty_like(parts)
    for part, member in enumerate(present.tolist()):
        places = np.flatnonzero(parts == part)
        rows[places] = np.arange(len(places))
        samples.append(read(member, places, memory.empty))
    return pick(samples, Picks(parts, rows), allocate)
