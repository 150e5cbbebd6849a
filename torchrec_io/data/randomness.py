"""Running users' code, with the random numbers that belong to its sample."""

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, default_rng

from ..codec.interface import Array
from ..features.seeds import Seeds, hash64, hashed, known_seeds, lazy_seeds


@dataclass(slots=True)
class _Call:
    """A running call to a user's function, for one sample (`row`) or for a whole batch (None)."""

    seeds: Seeds
    row: int | None
    purpose: str
    generator: Generator | None = None
    reads: int = 0

    def own_seeds(self) -> Array:
        return self.seeds() if self.row is None else self.seeds()[[self.row]]


class _Thread(threading.local):
    call: _Call | None = None
    streamed: tuple[Seeds, int] | None = None
    """The seeds and row that a stream last yielded, which a DataLoader's `collate_fn` needs."""


this_thread = _Thread()


def rng() -> Generator:
    """Return the NumPy generator of the sample, or the batch, that is being transformed.

    Under `Loader`, and for any stream or mixture, its numbers depend only on the seed, the epoch
    and the sample. Otherwise they follow torch's global generator.

    Example:
        >>> roll = lambda sample: int(tio.rng().integers(10**9))
        >>> dataset = tio.TFRecordDataset("train.tfrecord", transform=roll)
        >>> list(tio.Loader(dataset, threads=4)) == list(tio.Loader(dataset, num_workers=2))
        True
    """
    if (current := this_thread.call) is None:
        raise RuntimeError(
            "tio.rng() belongs to a sample, so it works only inside a transform, a filter or a "
            "window function. Elsewhere, use numpy.random.default_rng()."
        )
    if current.generator is None:
        current.generator = default_rng(_seed_for(current.purpose, current.own_seeds()))
    return current.generator


def _seed_for(purpose: str, seeds: Array) -> int:
    """A batch is seeded by its last sample. A batch sampler may also give an empty one."""
    return hash64(purpose, *seeds[-1:].tolist())


def call(
    function: Callable[..., Any], seeds: Seeds, row: int | None, purpose: str, *arguments: Any
) -> Any:
    """Call a user's function for one of the samples that have these seeds, or for all (None).

    Each purpose draws numbers of its own.
    """
    outer, this_thread.call = this_thread.call, _Call(seeds, row, purpose)
    try:
        return function(*arguments)
    except StopIteration as error:  # Any loop above would take it for the end of the data.
        raise RuntimeError(f"The {purpose} raised StopIteration.") from error
    finally:
        this_thread.call = outer


def unplanned_seeds(count: int) -> Seeds:
    """Return seeds for samples that no plan has seeded, as when a dataset is indexed."""
    this_thread.streamed = None
    if (current := this_thread.call) is None:
        return lazy_seeds(_from_torch, count)
    # A wrapper of our dataset, or a transform that reads another sample, passes its own seeds on.
    current.reads += 1
    salt = current.purpose, current.reads

    def derive() -> Array:
        own = current.own_seeds()
        numbers = own if len(own) == count else own[-1] + np.arange(count, dtype=np.uint64)
        return hashed(numbers, hash64(*salt))

    return lazy_seeds(derive)


def wrapped_seeds(seeds: Seeds) -> Seeds:
    """Return the seeds that `unplanned_seeds` gives samples that a wrapper reads one by one."""
    return lazy_seeds(lambda: hashed(seeds(), hash64("dataset", 1)))


def batch_seeds() -> Seeds | None:
    """Return the seeds of the batch that a `collate_fn` has been given, if it was planned."""
    if (current := this_thread.call) is not None:
        return current.own_seeds
    if (streamed := this_thread.streamed) is None:
        return None
    this_thread.streamed = None
    return _Call(*streamed, "").own_seeds


def portable(seeds: Seeds) -> Seeds:
    """Return a batch's seed, which is its last sample's, in a form that can be pickled."""
    return known_seeds(seeds()[-1:])


def _from_torch(count: int) -> Array:
    return torch.randint(2**63 - 1, (count,), device="cpu").numpy().view(np.uint64)


def seed_globals(seeds: Seeds) -> None:
    """Seed the generators that other libraries' transforms draw from. Only workers call this."""
    seed = _seed_for("globals", seeds())
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    random.seed(seed ^ 1)  # Given the same words, it would give NumPy's numbers.
