"""Running users' code, with the random numbers that belong to its sample."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.random import Generator, default_rng

from ..codec.interface import Array
from .seeds import Seeds, hash64


@dataclass(slots=True)
class Call:
    """A running call to a user's function, for one sample (`row`) or for a whole batch (None)."""

    seeds: Seeds
    row: int | None
    purpose: str
    generator: Generator | None = None
    reads: int = 0

    def own_seeds(self) -> Array:
        return self.seeds() if self.row is None else self.seeds()[[self.row]]


class _Thread(threading.local):
    call: Call | None = None
    streamed: tuple[Seeds, int] | None = None
    """The seeds and row that a stream last yielded, which a DataLoader's `collate_fn` needs."""


this_thread = _Thread()


def rng() -> Generator:
    """Return the NumPy generator of the sample, or the batch, that is being transformed.

    Under `Loader`, and for any stream or mixture, its numbers depend only on the seed, the epoch
    and the sample. Otherwise they follow torch's global generator.

    Examples:
        >>> roll = lambda sample: int(tio.rng().integers(10**9))
        >>> dataset = tio.TFRecordDataset("train.tfrecord", transform=roll)
        >>> list(tio.Loader(dataset, threads=4)) == list(tio.Loader(dataset, num_workers=2))
        True
    """
    if (current := this_thread.call) is None:
        raise RuntimeError(
            "tio.rng() belongs to a sample, so it works only inside a transform, a filter, a "
            "decoder or a window function. Elsewhere, use numpy.random.default_rng()."
        )
    if current.generator is None:
        current.generator = default_rng(seed_for(current.purpose, current.own_seeds()))
    return current.generator


def seed_for(purpose: str, seeds: Array) -> int:
    """Return the seed of some samples: that of the last, if the batch is not empty."""
    return hash64(purpose, *seeds[-1:].tolist())


def draw(name: str) -> int:
    """Return 64 random bits of the running call's sample. Unlike `rng`'s, they never change."""
    assert this_thread.call is not None
    return seed_for(name, this_thread.call.own_seeds())


def call(
    function: Callable[..., Any], seeds: Seeds, row: int | None, purpose: str, *arguments: Any
) -> Any:
    """Call a user's function for one of the samples that have these seeds, or for all (None).

    Each purpose draws numbers of its own.
    """
    outer, this_thread.call = this_thread.call, Call(seeds, row, purpose)
    try:
        return function(*arguments)
    except StopIteration as error:  # Any loop above would take it for the end of the data.
        raise RuntimeError(f"The {purpose} raised StopIteration.") from error
    finally:
        this_thread.call = outer
