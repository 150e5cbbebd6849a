"""Finds this process's rank and world size."""

import os
from typing import Any

import torch.distributed as dist

from .compat import accelerate
from .compat.lightning import lightning_ranks


class Ranks:
    """A rank and world size: the user's, or else a trainer's, torch.distributed's or torchrun's.

    They are looked up at each use, since a process group may start after a dataset is made.
    """

    _is_whole = False  # True in a copy pickled for a worker while Accelerate does the sharding.

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given = rank, world_size
        self._inherited: tuple[int, int] | None = None  # As detected when this was pickled.
        self.resolve()

    def resolve(self) -> tuple[int, int]:
        rank, size = self._given
        if self._trainer_shards():
            if self._given not in ((None, None), (None, 1), (0, 1)):
                raise ValueError(
                    "Accelerate shares this stream out among the ranks, so its own rank= and "
                    "world_size= would lose records. Leave them out, or give world_size=1."
                )
            return 0, 1
        if rank is None and size == 1:
            return 0, 1
        if self._given == (None, None) and accelerate.transformers_counts_examples():
            return 0, 1
        if rank is None or size is None:
            found_rank, found_size = self._detect() or (0, 1)
            if rank is None and size not in (None, found_size):
                raise ValueError(
                    f"world_size={size} is not this job's ({found_size}). Give rank= too."
                )
            if rank not in (None, found_rank):
                raise ValueError(
                    f"rank={rank} is not this process's ({found_rank} of {found_size}). "
                    "Give world_size= too: the number of ranks that get different data."
                )
            rank, size = found_rank, found_size
            if size > 1:
                accelerate.warn_if_hidden()
        if not 0 <= rank < size:
            raise ValueError(f"rank={rank} does not fit world_size={size}.")
        return int(rank), int(size)

    def _trainer_shards(self) -> bool:
        if accelerate.accelerate_shards() and (self._detect() or (0, 1))[1] > 1:
            accelerate.refuse_stateful_dispatch()
            return True
        return self._is_whole

    def _detect(self) -> tuple[int, int] | None:
        if found := lightning_ranks():
            return found
        if dist.is_available() and dist.is_initialized():
            peers = accelerate.ranks_per_replica()
            return dist.get_rank() // peers, dist.get_world_size() // peers
        if self._inherited is None and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return self._inherited

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, and no trainer in its call stack.
        return {**vars(self), "_inherited": self._detect(), "_is_whole": self._trainer_shards()}
