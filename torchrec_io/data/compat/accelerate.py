"""Detects Accelerate's prepared DataLoaders, which shard a stream and have no hook to say so."""

import sys
from threading import current_thread, main_thread
from typing import Any

from torch.utils.data import IterableDataset

from ...errors import warn
from .callers import caller

_DISPATCHER = "accelerate.data_loader.DataLoaderDispatcher."
_SHARD = "accelerate.data_loader.IterableDatasetShard."
_TRAINER = "transformers.trainer.Trainer."


def accelerate_shards() -> bool:
    """Whether Accelerate is calling, and wants the whole stream, to shard among the ranks."""
    return "accelerate" in sys.modules and caller(_DISPATCHER, _SHARD) is not None


def refuse_stateful_dispatch() -> None:
    """Raise if a dispatcher saves the stream's state, which counts batches it has yet to send."""
    if getattr(caller(_DISPATCHER), "use_stateful_dataloader", False):
        raise ValueError(
            "With use_stateful_dataloader=True, Accelerate would lose records of this stream when "
            "it resumes on several ranks. Set dispatch_batches=False in its "
            "DataLoaderConfiguration, or pass a Loader to register_for_checkpointing."
        )


def _state(name: str, attribute: str) -> Any:
    """Return an attribute of one of Accelerate's public singletons, or None if it is not in use."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    return getattr(getattr(module, name)(), attribute, None)


def warn_if_hidden() -> None:
    """Warn if this thread may be feeding a prepared DataLoader, which it could not see."""
    shared = getattr(_state("GradientState", "active_dataloader"), "dataset", None)
    if isinstance(shared, IterableDataset) and current_thread() is not main_thread():
        warn(
            "A thread is reading one rank's share of some data, while Accelerate shards an "
            "iterable. If it feeds that iterable, records are being lost: give its stream or "
            "Loader world_size=1. If not, give rank= and world_size= to end this warning."
        )


def ranks_per_replica() -> int:
    """Return how many consecutive ranks need equal batches, by Accelerate's ParallelismConfig."""
    config = _state("AcceleratorState", "parallelism_config")
    return int(config.tp_size * config.cp_size) if config else 1


def transformers_counts_examples() -> bool:
    """Whether `transformers.Trainer` is calling, for the unsharded length that it logs."""
    return "transformers" in sys.modules and caller(_TRAINER + "num_examples") is not None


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
    if loader is not None and (loader.state.num_processes > 1 or caller(_TRAINER) is not None):
        return int(loader.batch_size or 1)
    return None
