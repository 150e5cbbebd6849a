"""The plan of a stream that leaves samples out: by `filter`, or because they cannot be decoded.

Which records make a batch is then known only once they are decoded. So helpers decode and sift
blocks of records ahead of the plan, and a job is left to transform and batch those that passed.
A position is the place after the last of them, so it means what it does in any stream.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...codec.interface import Allocate, Array
from ...errors import TFRecordError
from ...plan.shuffle_buffer import ShuffleBuffer
from ...records.records import Records, warn_of
from ...storage.threads import Ahead, Helpers
from .. import bad_samples
from ..batch.rows import Lazy, Row, Transform, apply, plain, with_specs
from .job import Job, Plan, fail_with


class _Passed(NamedTuple):
    sample: Any
    position: Any
    records: Records
    seeds: Array
    row: int


@dataclass(eq=False)
class Sieve(Plan):
    windows: ShuffleBuffer
    helpers: Helpers
    batch_size: int | None
    drop_last: bool
    seeds_of: Callable[[Array, Array], Array]
    decode: Callable[[Records, Array], Sequence[Any]]
    skips: bool
    filter: Transform | None
    transform: Transform | None

    def __post_init__(self) -> None:
        self._blocks = self._read()
        self._coming: deque[Ahead[list[_Passed | TFRecordError | None]]] = deque()
        self._waiting: deque[_Passed] = deque()
        self._taken: list[_Passed] = []
        self._bad_in_a_row = 0

    def advance(self) -> bool:
        wanted = self.batch_size or 1
        while len(self._waiting) < wanted and self._sift_more():
            pass
        count = min(wanted, len(self._waiting))
        if count == 0 or (count < wanted and self.drop_last):
            return False
        self._taken += [self._waiting.popleft() for _ in range(count)]
        self.position = self._taken[-1].position
        return True

    def is_full(self) -> bool:
        return self.batch_size is not None or not self._waiting

    def cut(self) -> Job:
        taken, self._taken = self._taken, []

        def samples(allocate: Allocate) -> Sequence[Any]:
            if self.transform is None:
                return [each.sample for each in taken]
            return Lazy(lambda i: _transformed(self.transform, taken[i]), len(taken))

        seeds = np.array([each.seeds[each.row] for each in taken])
        return Job(samples, lambda: seeds)

    def _read(self) -> Iterator[Callable[[], list[Any]]]:
        try:
            for records, positions in self.windows.blocks():
                yield partial(self._sift, records, positions)
        except Exception as error:  # It waits for its turn, behind the blocks before it.
            yield partial(fail_with, error)

    def _sift_more(self) -> bool:
        for work in islice(self._blocks, 2 * self.helpers.width + 1 - len(self._coming)):
            self._coming.append(Ahead(work, self.helpers))
        if not self._coming:
            return False
        for outcome in self._coming.popleft().result():
            if isinstance(outcome, TFRecordError):
                self._bad_in_a_row += 1
                if self._bad_in_a_row == bad_samples.MAX_RUN:
                    raise bad_samples.too_many(outcome)
                warn_of("Skipped", outcome)
                continue
            self._bad_in_a_row = 0
            if outcome is not None:
                self._waiting.append(outcome)
        return True

    def _sift(self, records: Records, positions: Sequence[Any]) -> list[Any]:
        """Return for each record its sample, its error, or None if the filter refuses it."""
        seeds = self.seeds_of(records.files, records.numbers)
        whole = partial(self.decode, records, seeds)
        samples = bad_samples.attempt(whole) if self.skips else whole()
        outcomes: list[Any] = []
        for row, position in enumerate(positions):
            if isinstance(samples, TFRecordError):
                one = slice(row, row + 1)
                single = bad_samples.attempt(partial(self.decode, records[one], seeds[one]))
                if isinstance(single, TFRecordError):
                    outcomes.append(single)
                    continue
                passed = _Passed(single[0], position, records, seeds, row)
            else:
                passed = _Passed(samples[row], position, records, seeds, row)
            is_kept = self.filter is None or _apply(self.filter, "filter", passed)
            outcomes.append(passed if is_kept else None)
        return self._compacted(outcomes, records, seeds)

    def _compacted(self, outcomes: list[Any], records: Records, seeds: Array) -> list[Any]:
        """If few have passed, decode those again, so that a batch does not hold on to the rest."""
        rows = [row for row, outcome in enumerate(outcomes) if isinstance(outcome, _Passed)]
        if 0 < len(rows) <= len(outcomes) // 8:
            records, seeds = records[np.array(rows)].compacted(), seeds[rows]
            for i, (row, sample) in enumerate(zip(rows, self.decode(records, seeds), strict=True)):
                outcomes[row] = _Passed(sample, outcomes[row].position, records, seeds, i)
        return outcomes


def _apply(function: Transform, purpose: str, passed: _Passed) -> Any:
    sample, _, records, seeds, row = passed
    # A row that nobody has looked at is batched more quickly, so the function gets a dict apart.
    is_lazy = type(sample) is Row and sample.block is not None
    sample = sample.block.sample(sample.number) if is_lazy else plain(sample)
    return apply(function, purpose, sample, lambda: seeds, row, records)


def _transformed(transform: Any, passed: _Passed) -> Any:
    fields = getattr(passed.sample, "fields", None)
    sample = _apply(transform, "transform", passed)
    return sample if fields is None else with_specs(sample, fields)
