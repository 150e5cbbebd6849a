"""Finds a trainer in the call stack, for what its hooks do not tell the data."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def calls(*names: str) -> Iterator[FrameType]:
    """Yield this thread's frames, innermost first, whose `module.qualname` contains a name."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if any(part in name for part in names):
            yield frame
        frame = frame.f_back


def caller(*names: str) -> Any:
    """Return the `self` of the innermost frame that `calls(*names)` finds, or None."""
    return next((frame.f_locals.get("self") for frame in calls(*names)), None)
