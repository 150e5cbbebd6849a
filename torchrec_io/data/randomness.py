"""The seeds of samples and batches outside a plan, and of other libraries' generators."""

import random

import numpy as np
import torch

from ..codec.interface import Array
from ..features.calls import Call, seed_for, this_thread
from ..features.calls import call as call
from ..features.seeds import Seeds, hash64, hashed, known_seeds, lazy_seeds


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
    return Call(*streamed, "").own_seeds


def portable(seeds: Seeds) -> Seeds:
    """Return a batch's seed, which is its last sample's, in a form that can be pickled."""
    return known_seeds(seeds()[-1:])


def _from_torch(count: int) -> Array:
    return torch.randint(2**63 - 1, (count,), device="cpu").numpy().view(np.uint64)


def seed_globals(seeds: Seeds) -> None:
    """Seed the generators that other libraries' transforms draw from. Only workers call this."""
    seed = seed_for("globals", seeds())
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
    random.seed(seed ^ 1)  # Given the same words, it would give NumPy's numbers.
