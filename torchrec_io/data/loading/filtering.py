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
from ...codec.interface import Array
from ...errors import TFRecordError
from ...features.columns import Picks
from ...features.seeds import Seeds, known_seeds
from ...plan.shuffle_buffer import ShuffleBuffer
from ...records.records import Records, warn_of
from ...storage.threads import Executor, Prefetch, raise_if_stopped
from .. import bad_samples
from ..batch.rows import Block
from ..batch.samples import Transform, call_on_row, transformed
from .job import Batching, Job, Plan, defer_error, joined, raise_deferred

_Kept: TypeAlias = tuple[Job, int, Sequence[Any], int]
"""`(job, row, positions, record)` of a sample that has passed. It ends at `positions[record]`."""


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

    def advance(self) -> Any:
        wanted = self.batching.size or 1
        while len(self._waiting) < wanted and self._take_block():
            pass
        if not self.batching.is_item(count := min(wanted, len(self._waiting))):
            return None
        self._added += [self._waiting.popleft() for _ in range(count)]
        _, _, positions, record = self._added[-1]
        return positions[record]

    def is_full(self) -> bool:
        return self.batching.size is not None or not self._waiting

    def cut(self) -> Job:
        (owners, rows, _, _), self._added = zip(*self._added, strict=True), []
        numbers = {job: number for number, job in enumerate(dict.fromkeys(owners))}
        parts = np.array(list(map(numbers.get, owners)))
        return joined(list(numbers), Picks(parts, np.array(rows)))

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

        def decode(rows: Array) -> tuple[Block, Seeds]:
            job = self.job_of(records[rows])
            return cast(Block, job.run(memory.empty)), job.seeds

        return [
            outcome if isinstance(outcome, TFRecordError) else self._kept(*outcome, positions, rows)
            for rows, outcome in bad_samples.split_at_bad(decode, everything, self.skips)
        ]

    def _kept(
        self, block: Block, seeds: Seeds, positions: Sequence[Any], numbers: Array
    ) -> list[_Kept]:
        rows = []
        for row in range(len(block)):
            raise_if_stopped()
            if self.filter is None or call_on_row(self.filter, "filter", block, seeds, row):
                rows.append(row)
        records = numbers[rows].tolist()
        if 0 < len(rows) <= len(block) // 8:  # Copied, so that a batch does not keep the rest.
            columns = block.columns.take(np.array(rows))
            block = Block(len(rows), lambda _: columns, memory.empty, block.copies)
            seeds, rows = known_seeds(seeds()[rows]), list(range(len(rows)))
        transform = self.transform  # A job that held this plan would make a cycle.
        job = Job(lambda block, seeds, _: transformed(block, transform, seeds), block, seeds)
        return list(zip(repeat(job), rows, repeat(positions), records))
