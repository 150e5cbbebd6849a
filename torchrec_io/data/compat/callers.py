"""Finds a trainer in the call stack, for what its hooks do not tell the data."""

import sys
from types import FrameType
from typing import Any


def caller(*names: str) -> Any:
    """Return `self` in the innermost method whose `module.qualname` contains a name, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if any(part in name for part in names) and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
