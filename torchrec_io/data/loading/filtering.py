"""The plan of a stream that leaves samples out: by `filter`, or because they cannot be decoded.

Which records make a batch is then known only once they are decoded. So the executor decodes and
filters blocks of records ahead of the plan, and a job is left to join the rows that were kept.
A position is the place after the last of them, so it means what it does in any stream.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any, TypeAlias, cast

import numpy as np

from ...codec import memory
from ...codec.interface import Allocate, Array
from ...errors import TFRecordError
from ...features.columns import Picks
from ...features.seeds import Seeds, known_seeds, lazy_seeds
from ...plan.shuffle_buffer import ShuffleBuffer
from ...records.records import Records, warn_of
from ...storage.threads import Executor, Prefetch, raise_if_stopped
from .. import bad_samples
from ..batch.rows import Block
from ..batch.samples import Samples, Transform, call_on_row, pick, transformed
from .job import Batching, Job, Plan, defer_error, raise_deferred


@dataclass(eq=False, slots=True)
class _Part:
    """Some samples that were decoded together."""

    block: Block
    seeds: Seeds
    positions: Sequence[Any]
    """The position after each of the records that they were read among."""


_Kept: TypeAlias = tuple[_Part, int, int]
"""A sample that has passed: its part, its row in that, and its index in the part's `positions`."""


@dataclass(eq=False)
class FilterPlan(Plan):
    buffer: ShuffleBuffer
    batching: Batching
    job_of: Callable[[Records], Job]
    executor: Executor
    skips: bool
    filter: Transform | None
    transform: Transform | None

    def __post_init__(self) -> None:
        self._blocks = defer_error(self.buffer.blocks())
        self._coming: deque[Prefetch[list[list[_Kept] | TFRecordError]]] = deque()
        self._waiting: deque[_Kept] = deque()
        self._added: list[_Kept] = []
        self._bad_in_a_row = 0

    def advance(self) -> bool:
        wanted = self.batching.size or 1
        while len(self._waiting) < wanted and self._take_block():
            pass
        if not self.batching.is_item(count := min(wanted, len(self._waiting))):
            return False
        self._added += [self._waiting.popleft() for _ in range(count)]
        part, _, record = self._added[-1]
        self.position = part.positions[record]
        return True

    def is_full(self) -> bool:
        return self.batching.size is not None or not self._waiting

    def cut(self) -> Job:
        (owners, rows, _), self._added = zip(*self._added, strict=True), []
        numbers = {part: number for number, part in enumerate(dict.fromkeys(owners))}
        picks = Picks(np.array(list(map(numbers.get, owners))), np.array(rows))
        seeds = lazy_seeds(_picked_seeds, [part.seeds for part in numbers], picks)
        return Job(self._join, (list(numbers), picks), seeds)

    def _join(self, kept: tuple[list[_Part], Picks], seeds: Seeds, allocate: Allocate) -> Samples:
        parts, picks = kept
        samples = [transformed(part.block, self.transform, part.seeds) for part in parts]
        return pick(samples, picks, allocate)

    def _take_block(self) -> bool:
        """Add the samples that the next block has kept to those waiting, unless there is none."""
        for block in islice(self._blocks, 2 * self.executor.width + 1 - len(self._coming)):
            self.tries += 0 if isinstance(block, Exception) else len(block[0])
            self._coming.append(Prefetch(partial(self._select, block), self.executor))
        if not self._coming:
            return False
        for outcome in self._coming.popleft().result():
            if isinstance(outcome, TFRecordError):
                self._bad_in_a_row += 1
                if self._bad_in_a_row == bad_samples.MAX_RUN:
                    raise bad_samples.too_many(outcome)
                warn_of("Skipped", outcome)
            else:
                self._bad_in_a_row = 0
                self._waiting += outcome
        return True

    def _select(self, block: tuple[Records, Sequence[Any]] | Exception) -> list[Any]:
        """Decode and filter a block. Return runs of kept samples, and each bad sample's error."""
        raise_if_stopped()
        records, positions = raise_deferred(block)
        everything = np.arange(len(records))

        def decode(rows: Array) -> _Part:
            job = self.job_of(records[rows])
            return _Part(cast(Block, job.run(memory.empty)), job.seeds, positions)

        return [
            outcome if isinstance(outcome, TFRecordError) else self._kept(outcome, rows)
            for rows, outcome in bad_samples.split_at_bad(decode, everything, self.skips)
        ]

    def _kept(self, part: _Part, numbers: Array) -> list[_Kept]:
        block, rows = part.block, []
        for row in range(len(block)):
            raise_if_stopped()
            if self.filter is None or call_on_row(self.filter, "filter", block, part.seeds, row):
                rows.append(row)
        records = numbers[rows].tolist()
        if 0 < len(rows) <= len(block) // 8:  # Copied, so that a batch does not keep the rest.
            columns = block.columns.take(np.array(rows))
            part.block = Block(len(rows), lambda _: columns, memory.empty, block.copies)
            part.seeds, rows = known_seeds(part.seeds()[rows]), list(range(len(rows)))
        return list(zip(repeat(part), rows, records))


def _picked_seeds(parts: list[Seeds], picks: Picks) -> Array:
    arrays = [seeds() for seeds in parts]
    firsts = np.cumsum([0, *map(len, arrays)])
    return np.concatenate(arrays)[firsts[picks.parts] + picks.rows]  # type: ignore[no-any-return]
