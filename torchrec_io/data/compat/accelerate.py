"""Detects Accelerate's prepared DataLoaders, which shard a stream and have no hook to say so."""

import sys

from .callers import caller, calls

_DISPATCHER = "accelerate.data_loader.DataLoaderDispatcher."
_SHARD = "accelerate.data_loader.IterableDatasetShard."
_TRAINER = "transformers.trainer.Trainer."


def accelerate_shards() -> bool:
    """Whether Accelerate is calling, and wants the whole stream, to shard among the ranks."""
    return "accelerate" in sys.modules and any(calls(_DISPATCHER, _SHARD))


def transformers_counts_examples() -> bool:
    """Whether `transformers.Trainer` is calling, for the unsharded length that it logs."""
    return "transformers" in sys.modules and any(calls(_TRAINER + "num_examples"))


def items_per_worker_turn() -> int | None:
    """Return how many consecutive items Accelerate takes from a worker, or None if any will do.

    Accelerate drops the odd samples of a short batch that is not the last, and Trainer ends an
    epoch after `len(loader)` batches. So workers take turns, and only the last batch is short.
    """
    if "accelerate" not in sys.modules:
        return None
    if (shard := caller(_SHARD)) is not None:
        return int(shard.batch_size * (1 if shard.split_batches else shard.num_processes))
    loader = caller(_DISPATCHER + "__iter__")
    if loader is not None and (loader.state.num_processes > 1 or any(calls(_TRAINER))):
        return int(loader.batch_size or 1)
    return None
