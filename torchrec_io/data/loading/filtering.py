"""The plan of a stream that leaves samples out: by `filter`, or because they cannot be decoded.

Which records make a batch is then known only once they are decoded. So the executor decodes and
filters blocks of records ahead of the plan, and a job is left to join the rows that were kept.
A position is the place after the last of them, so it means what it does in any stream.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from ...codec import memory
from ...codec.interface import Array
from ...errors import TFRecordError
from ...features.columns import Picks
from ...features.seeds import Seeds, known_seeds
from ...plan.shuffle_buffer import Positions
from ...records.records import Records, warn_of
from ...storage.threads import Executor, Prefetch, raise_if_stopped
from .. import bad_samples
from ..batch.rows import Block
from ..batch.samples import Transform, call_on_row, transformed
from .job import Blocks, Job, Parts, defer_error, joined, raise_deferred


@dataclass
class Filter:
    """Decodes blocks of records on the executor, and chooses among their samples."""

    job_of: Callable[[Parts], Job]
    executor: Executor
    skips: bool
    filter: Transform | None
    transform: Transform | None

    def kept(self, blocks: Blocks) -> Generator[Any, None, int]:
        """Yield blocks of the samples that pass, for `job_of_kept`. Return how many were tried."""
        tasks = (Prefetch(partial(self._select, b), self.executor) for b in defer_error(blocks))
        coming = deque(islice(tasks, 2 * self.executor.width + 1))
        tries = bad_in_a_row = 0
        while coming:
            for numbers, outcome in coming.popleft().result():
                tries += len(numbers)
                if isinstance(outcome, TFRecordError):
                    bad_in_a_row += 1
                    if bad_in_a_row == bad_samples.MAX_RUN:
                        raise bad_samples.too_many(outcome)
                    warn_of("Skipped", outcome)
                    continue
                bad_in_a_row = 0
                if outcome:
                    yield outcome
            coming.extend(islice(tasks, 1))
        return tries

    def _select(self, block: tuple[Records, Any, range] | Exception) -> list[Any]:
        """Decode and filter a block. Return runs of rows, each with its error or what passed."""
        raise_if_stopped()
        window, positions, rows = raise_deferred(block)

        def decode(rows: Array) -> tuple[Block, Seeds]:
            job = self.job_of([(window, rows)])
            return cast(Block, job.run(memory.empty)), job.seeds

        runs = bad_samples.split_at_bad(decode, np.arange(rows.start, rows.stop), self.skips)
        return [
            (run, found if isinstance(found, TFRecordError) else self._pass(*found, positions, run))
            for run, found in runs
        ]

    def _pass(self, block: Block, seeds: Seeds, positions: Positions, numbers: Array) -> Any:
        """Return the block of the decoded samples that pass the filter, or None if none does."""
        rows = []
        for row in range(len(block)):
            raise_if_stopped()
            if self.filter is None or call_on_row(self.filter, "filter", block, seeds, row):
                rows.append(row)
        if not rows:
            return None
        positions = replace(positions, handed_out=(numbers[rows] + 1).tolist())
        if len(rows) <= len(block) // 8:  # Copied, so that a batch does not keep the rest.
            columns = block.columns.take(np.array(rows))
            block = Block(len(rows), lambda _: columns, memory.empty, block.copies)
            seeds, rows = known_seeds(seeds()[rows]), list(range(len(rows)))
        job = Job(lambda kept, own, _: transformed(kept, self.transform, own), block, seeds)
        return (job, np.array(rows)), positions, range(len(rows))


def job_of_kept(parts: Parts) -> Job:
    """Join some kept samples. Their table is a decoded job, and the rows of it that passed."""
    rows = [passed[chosen] for (_, passed), chosen in parts]
    owners = np.arange(len(parts)).repeat(list(map(len, rows)))
    return joined([job for (job, _), _ in parts], Picks(owners, np.concatenate(rows)))
