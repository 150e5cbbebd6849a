"""Accelerate's `prepare`, which transformers.Trainer calls by itself."""

import sys

from .callers import caller, calls

_DISPATCHER = "accelerate.data_loader.DataLoaderDispatcher."
_SHARD = "accelerate.data_loader.IterableDatasetShard."
_TRAINER = "transformers.trainer.Trainer."


def accelerate_shards() -> bool:
    """Whether the caller wants all of a stream, to share it out among the ranks by itself."""
    return "accelerate" in sys.modules and any(calls(_DISPATCHER, _SHARD))


def transformers_counts_examples() -> bool:
    """Whether the caller wants the length of a whole stream, for its logs."""
    return "transformers" in sys.modules and any(calls(_TRAINER + "num_examples"))


def accelerate_turn() -> int | None:
    """Return how many items the caller takes from each worker in turn, if that must come out even.

    Accelerate drops the odd samples of a short batch that is not the last, and Trainer ends an
    epoch after `len(loader)` batches. So workers must not each make a short batch of their own.
    """
    if "accelerate" not in sys.modules:
        return None
    if (shard := caller(_SHARD)) is not None:
        return int(shard.batch_size * (1 if shard.split_batches else shard.num_processes))
    loader = caller(_DISPATCHER + "__iter__")
    if loader is not None and (loader.state.num_processes > 1 or any(calls(_TRAINER))):
        return int(loader.batch_size or 1)
    return None
