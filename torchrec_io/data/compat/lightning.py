"""Follows Lightning's ranks, epochs and checkpoints, without importing Lightning.

Lightning calls `state_dict` and `load_state_dict`, but no hook gives a loader its Trainer, so that
is found in the call stack. `sampler.set_epoch` comes only after the first `iter()` and prefetch,
and a callback must be added by the user, or through an entry point to everyone's Trainers.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ...errors import warn
from ...plan.state import from_state
from ..loading.progress import EpochTracker, Loop
from .callers import caller

Advance = Callable[[Loop, Any], None]
_FETCHER = ".loops.fetchers._DataFetcher."  # In `lightning.pytorch` or `pytorch_lightning`.
_TRAINER = ".trainer.trainer.Trainer."
_last_trainer: weakref.ref[Any] | None = None


def _find_trainer() -> Any:
    """Return the Trainer that is calling or, for other threads, the last that did while it runs."""
    global _last_trainer
    if trainer := caller("lightning.pytorch" + _TRAINER, "pytorch_lightning" + _TRAINER):
        _last_trainer = weakref.ref(trainer)
        return trainer
    trainer = _last_trainer and _last_trainer()
    return trainer if trainer and trainer.state.status == "running" else None


def lightning_ranks() -> tuple[int, int] | None:
    """Return the data-parallel rank and world size of the Trainer that is running, if one is."""
    if (trainer := _find_trainer()) is None:
        return None
    try:
        given = trainer.distributed_sampler_kwargs
    except RuntimeError:  # Its strategy has yet to make the device mesh.
        return None
    return (given["rank"], given["num_replicas"]) if given else (0, 1)


def lightning_guesses_batch_size() -> bool:
    """Whether `self.log` is iterating our caller to infer the batch size, which has no hook."""
    return sys._getframe(2).f_code.co_name == "_extract_batch_size"


class LightningTracker(EpochTracker):
    """An EpochTracker that, under `Trainer.fit`, saves only the batches that were trained on."""

    def __init__(self) -> None:
        super().__init__()
        self._was_loaded = False  # Whether a state was loaded since Lightning's last `iter()`.
        self._epoch_was_set = False  # Whether `set_epoch` followed the last training batch or load.
        self._trained: Any = None  # Lightning's batch counter. `global_step` counts only updates.
        self._fetched = 0  # What that counter will read once all fetched batches are trained on.
        # The resume points before the batch in the training step, and before the prefetched one.
        self._rewind_points: deque[tuple[int, Any]] = deque(maxlen=2)

    def resume_point(self) -> tuple[int, Any]:
        untrained = self._fetched - self._trained.processed if self._trained else 0
        if untrained > 0 and self._rewind_points:
            return self._rewind_points[-min(untrained, len(self._rewind_points))]
        return super().resume_point()

    def set_epoch(self, epoch: int) -> None:
        if epoch not in (self.epoch, self._finished_epoch):
            self._rewind_points.clear()
        super().set_epoch(epoch)
        self._epoch_was_set = True

    def load(self, epoch: int, position: Any) -> None:
        super().load(epoch, position)
        self._was_loaded, self._epoch_was_set = True, False
        self._rewind_points.clear()

    def advance(self, loop: Loop, position: Any) -> None:
        if loop.batches:  # More than a peek, so this loop's position is the one to save.
            self._rewind_points.clear()
        super().advance(loop, position)

    def _advance_training(self, loop: Loop, position: Any) -> None:
        """Like `advance`, for a batch that Lightning has fetched and has yet to train on."""
        self._rewind_points.append((loop.epoch, loop.position))
        self._fetched += 1
        self._epoch_was_set = False
        super().advance(loop, position)

    def iterate(self, loader: object, loop: Callable[[Advance], Iterator[Any]]) -> Iterator[Any]:
        """Return `loop(advance)`, the loader's batches. Under `fit`, go to Lightning's epoch."""
        trainer = _find_trainer()  # Even without a fetcher: the loop's threads cannot find it.
        if trainer is None or (fetcher := caller(_FETCHER)) is None:
            return loop(self.advance)
        fit = trainer.fit_loop
        # `trainer.training` cannot tell: a validation hook may set up the training data.
        if fetcher is not fit._data_fetcher:
            self.set_epoch(self.epoch)  # No warning: `limit_val_batches` means the same batches.
            return loop(self.advance)
        # With `training_step(dataloader_iter)`, Lightning prefetches nothing, and counts steps.
        prefetches = hasattr(fetcher, "prefetch_batches")
        batches = loop(self._advance_training if prefetches else self.advance)
        if caller(_FETCHER + "__next__") is not None:
            return batches  # The shorter of several loaders starts again.

        if not hasattr(fit, "is_resuming") and trainer.ckpt_path:
            warn("For a Loader to resume exactly, upgrade Lightning to 2.6.")
        if getattr(fit, "is_resuming", False):
            batches = self._resume(fit, loader, batches)
        elif self._trained:  # The previous epoch is over, even if `limit_train_batches` cut it.
            self._end_epoch(trainer)
        elif trainer.current_epoch > self.epoch:  # Each epoch has a new Loader.
            self.set_epoch(trainer.current_epoch)
        self._trained = fit.epoch_loop.batch_progress.total
        self._fetched, self._was_loaded = self._trained.processed, False
        self._rewind_points.clear()
        return batches

    def _end_epoch(self, trainer: Any) -> None:
        """Skip the rest of a begun epoch. After `set_epoch`, or to overfit, restart it instead."""
        epoch, position = self.resume_point()
        restarts = position is None or self._epoch_was_set or trainer.overfit_batches > 0
        self._go_to(epoch if restarts else epoch + 1, None)

    def _resume(self, fit: Any, loader: object, batches: Iterator[Any]) -> Iterator[Any]:
        """Go to the checkpoint's position, and return the first iterator of the resumed run."""
        current, total = fit.epoch_loop.batch_progress.current, fit.epoch_loop.batch_progress.total
        is_over = fit.trainer.is_last_batch and current.ready == current.processed
        # After an epoch's end, Lightning does not load the loaders' states, and no hook has them.
        stateful = [each for each in fit._combined_loader.flattened if hasattr(each, "state_dict")]
        unloaded = dict(zip(map(id, stateful), fit._combined_loader_states_to_load, strict=False))
        if "position" in (state := unloaded.get(id(loader), {})):
            epoch, _, position = from_state(state)
            self.load(epoch, position)
        elif not self._was_loaded:  # `trainer.current_epoch` may still be one too low here.
            self.load(fit.epoch_progress.current.processed, None)
            if fit.restarting and not is_over and current.processed:
                _warn("has no state of this Loader, so its epoch starts again", "an epoch's end")
        if fit.restarting and not is_over:  # Lightning goes on in the middle of the epoch.
            return batches
        if not is_over and super().resume_point()[1] is not None:
            _warn(
                "ends an epoch that was stopped early, so Lightning leaves out the rest of that",
                "a step, with ModelCheckpoint(every_n_train_steps=n)",
            )
        self._end_epoch(fit.trainer)
        if not fit.restarting:  # Lightning begins the next epoch.
            return batches
        if total.ready == total.processed == total.completed + 1:  # Saved within the last step.
            return _counting_epoch(fit.epoch_progress, batches)
        return iter(())  # Lightning enters the finished epoch once more, and would take a batch.


def _counting_epoch(progress: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield `batches`, and count their epoch as started, which Lightning fails to do.

    Otherwise Lightning would take each later mid-epoch checkpoint for one from an epoch's end.
    """
    if progress.total.processed < progress.total.started:  # Lightning is only prefetching.
        yield from islice(batches, 1)
    if progress.total.processed == progress.total.started:
        progress.increment_ready()
        progress.increment_started()
    yield from batches


def _warn(problem: str, way_out: str) -> None:
    warn(
        f"This checkpoint {problem}. To go on with exactly the batches of an unbroken run, resume "
        f"from one that was saved at {way_out}."
    )
