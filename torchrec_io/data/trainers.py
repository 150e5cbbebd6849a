"""All that is particular to a trainer. No trainer is imported here.

Trainers do not tell data that they are driving it, and what they then do to it would be silently
wrong. So the data looks at who is calling. tests/interop runs each trainer against this file.
"""

import sys
from collections.abc import Iterator
from types import FrameType


def _callers(*modules: str) -> Iterator[FrameType]:
    """Yield this thread's running calls in modules whose names end like this, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").endswith(modules):
            yield frame
        frame = frame.f_back


def lightning_guesses_batch_size() -> bool:
    """Whether `self.log` is walking a batch, to weigh it by the length of its first tensor."""
    frames = _callers("lightning.pytorch.utilities.data", "pytorch_lightning.utilities.data")
    return any(frame.f_code.co_name == "_extract_batch_size" for frame in frames)
