"""Finding a trainer in the call stack."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def calls(*names: str) -> Iterator[FrameType]:
    """Yield this thread's running calls, innermost first, whose full names hold one of these."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if any(part in name for part in names):
            yield frame
        frame = frame.f_back


def caller(*names: str) -> Any:
    """Return the `self` of the innermost such call, or None."""
    return next((frame.f_locals.get("self") for frame in calls(*names)), None)
