"""A stream as a feed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from ...codec import memory
from ...codec.interface import Allocate, Array, Check
from ...features.seeds import Seeds, hashed
from ...plan import order
from ...plan.shuffle_buffer import ShuffleBuffer
from ...plan.state import Pass
from ...plan.stream import Router
from ...records.records import Records
from ...storage.threads import NO_HELPERS, Ahead, Helpers
from .. import bad_samples
from ..batch.maker import SampleMaker
from ..batch.rows import Transform
from ..randomness import once
from .filtering import Sieve
from .job import Feed, Job, Part, Plan


class _Transforming(Protocol):
    """The stream, whose transform the user may replace at any time."""

    transform: Transform | None


@dataclass
class StreamFeed(Feed):
    stream: _Transforming
    router: Router
    maker: SampleMaker
    filter: Transform | None

    def __post_init__(self) -> None:
        self.batch_size = self.router.batch_size

    def length(self, workers: int) -> int:
        return self.router.steps()

    def layout(self, workers: int) -> dict[str, Any]:
        return self.router.layout(workers)

    def plan(self, this: Pass, position: Any, helpers: Helpers) -> Plan:
        router, keep, transform = self.router, self.filter, self.stream.transform
        must_keep_step = router.share.must_keep_step
        if keep and must_keep_step and not this.is_endless:
            raise ValueError(
                "With filter=, ranks would take different numbers of steps, and training would "
                'hang. Read the stream through Mixture([stream], [1], stop="never"), or pass '
                'balance="none" if the ranks need not stay in step.'
            )
        windows = router.windows(this, position, helpers)
        key = order.hash64("samples", router.seed, this.epoch, this.repeat, this.salt)
        seeds_of = partial(_seeds_of, key)
        meets_bad_values = router.skips and self.maker.can_be_undecodable
        if keep or (meets_bad_values and not must_keep_step):
            return Sieve(
                windows,
                helpers,
                self.batch_size,
                router.drop_last,
                seeds_of,
                lambda records, seeds: self._samples(records, lambda: seeds, memory.empty, None),
                router.skips,
                keep,
                transform,
            )
        samples = self._transformed
        if meets_bad_values:
            samples = partial(self._in_step, Ahead(partial(router.stand_ins, this), NO_HELPERS))
        has_parts = self.maker.reads_batches_together and not (meets_bad_values or transform)
        return _StreamPlan(windows, self.batch_size, router.drop_last, seeds_of, samples, has_parts)

    def _samples(
        self, records: Records, seeds: Seeds, allocate: Allocate, transform: Transform | None
    ) -> Sequence[Any]:
        if self.router.verify and not self.router.skips:  # A skipping cursor has checked them.
            records.pending = Check.PAYLOADS
        return self.maker.samples(records, seeds, allocate, transform, self.batch_size is None)

    def _transformed(self, records: Records, seeds: Seeds, allocate: Allocate) -> Sequence[Any]:
        return self._samples(records, seeds, allocate, self.stream.transform)

    def _in_step(
        self, stand_ins: Ahead[Records], records: Records, seeds: Seeds, allocate: Allocate
    ) -> Sequence[Any]:
        """Repeat a sound record for each bad one. The bad one's key decides which."""

        def choices(row: int) -> Iterator[Callable[[], Sequence[Any]]]:
            one = partial(self._transformed, seeds=lambda: seeds()[[row]], allocate=memory.empty)
            yield partial(one, records[row : row + 1])
            others = stand_ins.result()
            for other in order.shuffled(len(others), int(seeds()[row])).tolist():
                yield partial(one, others[other : other + 1])

        whole = partial(self._transformed, records, seeds, allocate)
        return bad_samples.replacing(whole, choices, len(records), "Skipped")


@dataclass(eq=False)
class _StreamPlan(Plan):
    windows: ShuffleBuffer
    batch_size: int | None
    drop_last: bool
    seeds_of: Callable[[Array, Array], Array]
    samples: Callable[[Records, Seeds, Allocate], Sequence[Any]]
    has_parts: bool

    def advance(self) -> bool:
        wanted = self.batch_size or 1
        count = self.windows.advance(wanted)
        if count == 0 or (count < wanted and self.drop_last):
            return False
        self.position = self.windows.position
        return True

    def is_full(self) -> bool:
        return self.batch_size is not None or self.windows.is_full

    def cut(self) -> Job:
        records = self.windows.cut()
        samples, seeds, _ = self._job(records)
        part = (
            Part(self._joined, records, len(records))
            if self.has_parts and self.batch_size
            else None
        )
        return Job(samples, seeds, part)

    def jobs(self) -> Iterator[tuple[Job, Sequence[Any]]]:
        if self.batch_size is not None:
            return super().jobs()
        return ((self._job(records), positions) for records, positions in self.windows.blocks())

    def _joined(self, parts: list[Records]) -> Job:
        return self._job(Records.join(parts))

    def _job(self, records: Records) -> Job:
        # Seeds outlive their job. They must not keep its buffer from being reused while it is hot.
        seeds = once(partial(self.seeds_of, records.files, records.numbers))
        return Job(partial(self.samples, records, seeds), seeds)


def _seeds_of(key: int, files: Array, numbers: Array) -> Array:
    return hashed(files << 40 | numbers, key)
