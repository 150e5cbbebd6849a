"""All that is particular to a trainer. No trainer is imported here.

Trainers do not tell data that they are driving it, and what they then do to it would be silently
wrong. So the data looks at who is calling. tests/interop runs each trainer against this file.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..loading.progress import Bookmark
from .callers import caller, calls

_FETCHER = ".loops.fetchers._DataFetcher."


def lightning_guesses_batch_size() -> bool:
    """Whether `self.log` is walking a batch, to weigh it by the length of its first tensor."""
    return sys._getframe(2).f_code.co_name == "_extract_batch_size"


class _Trained:
    """Counts the batches that Lightning has trained on, which is behind those that it has taken."""

    def __init__(self, progress: Any) -> None:
        self._total, self._before = progress.total, progress.total.processed

    def __call__(self) -> int:
        return int(self._total.processed - self._before)


def follow_lightning(
    loader: object, bookmark: Bookmark, loop: Callable[[bool], Iterator[Any]]
) -> Iterator[Any]:
    """Return a Loader's `loop(is_followed)`, from where Lightning needs it if that is who asks."""
    if (fetcher := caller(_FETCHER)) is None:
        return loop(False)
    fit = caller(".loops.fit_loop._FitLoop.")
    if fit is None or fetcher is not fit._data_fetcher:
        bookmark.set_epoch(bookmark.epoch)  # With `limit_val_batches`, the same batches are meant.
        return loop(False)
    # With `training_step(dataloader_iter)`, Lightning takes nothing ahead, and counts only steps.
    batches = loop(hasattr(fetcher, "prefetch_batches"))
    if any(calls(_FETCHER + "__next__")):  # The shorter of several loaders goes round again.
        return batches

    if not hasattr(fit, "is_resuming") and fit.trainer.ckpt_path:
        warnings.warn("For a Loader to resume exactly, upgrade Lightning to 2.6.", stacklevel=1)
    if getattr(fit, "is_resuming", False):
        batches = _resume(fit, loader, bookmark, batches)
    elif bookmark.is_followed:  # The last epoch is over, even if `limit_train_batches` cut it.
        bookmark.end_epoch(repeat=fit.trainer.overfit_batches > 0)
    elif fit.trainer.current_epoch > bookmark.epoch:  # Loaders are made anew for each epoch.
        bookmark.set_epoch(fit.trainer.current_epoch)
    bookmark.follow(_Trained(fit.epoch_loop.batch_progress))
    return batches


def _resume(fit: Any, loader: object, bookmark: Bookmark, batches: Iterator[Any]) -> Iterator[Any]:
    """Put the bookmark where the checkpoint says, and return Lightning's first loop."""
    progress = fit.epoch_loop.batch_progress
    is_over = progress.is_last_batch and progress.current.ready == progress.current.processed
    # From the end of an epoch, Lightning keeps the loaders' states to itself.
    stateful = [each for each in fit._combined_loader.flattened if hasattr(each, "state_dict")]
    unloaded = dict(zip(map(id, stateful), fit._combined_loader_states_to_load, strict=False))
    if "position" in (state := unloaded.get(id(loader), {})):
        bookmark.load(state["epoch"], state["position"])
    elif not bookmark.was_loaded:
        bookmark.load(fit.epoch_progress.current.processed, None)
        if fit.restarting and not is_over and progress.current.processed:
            _warn("has no state of this Loader, so its epoch starts again", "an epoch's end")
    if not fit.restarting and not is_over and bookmark.position is not None:
        _warn(
            "ends an epoch that was stopped early, so Lightning leaves out the rest of that",
            "a step, with ModelCheckpoint(every_n_train_steps=n)",
        )
    if is_over or not fit.restarting:
        bookmark.end_epoch(repeat=fit.trainer.overfit_batches > 0)
    if not (is_over and fit.restarting):
        return batches
    if progress.total.ready == progress.total.processed == progress.total.completed + 1:
        return _next_epoch(fit.epoch_progress, batches)  # It was saved within the last step.
    return iter(())  # Lightning enters the finished epoch once more, and would take a batch.


def _next_epoch(progress: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Lightning moves on to this epoch without counting it as begun, so count it here.

    Otherwise it would take each later checkpoint from an epoch's middle for one from its end.
    """
    if progress.total.processed < progress.total.started:  # It is only taking a batch ahead.
        yield from islice(batches, 1)
    if progress.total.processed == progress.total.started:
        progress.increment_ready()
        progress.increment_started()
    yield from batches


def _warn(problem: str, way_out: str) -> None:
    warnings.warn(
        f"This checkpoint {problem}. To go on with exactly the batches of an unbroken run, resume "
        f"from one that was saved at {way_out}.",
        stacklevel=1,
    )
