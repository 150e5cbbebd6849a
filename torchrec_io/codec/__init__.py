"""Bytes to columns: one small interface, and two engines that behave alike."""

import functools
import os
import warnings

from .reference import Engine


@functools.cache
def _select(choice: str) -> Engine:
    if choice not in ("", "native", "python"):
        raise ValueError(f'TORCHREC_IO_ENGINE must be "native" or "python", not {choice!r}.')
    if choice == "python":
        return Engine()
    try:
        from .native import NativeEngine
    except ImportError as error:
        if choice == "native":
            raise
        warnings.warn(
            f"torchrec_io's C extension is not available ({error}), so it reads with the much "
            "slower Python engine. Install a C compiler and reinstall, or set "
            "TORCHREC_IO_ENGINE=python to accept this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return Engine()
    return NativeEngine()


def active() -> Engine:
    """Return the engine in use."""
    return _select(os.environ.get("TORCHREC_IO_ENGINE", ""))


def engine() -> str:
    """Return `"native"` or `"python"`. Setting `TORCHREC_IO_ENGINE` to either insists on it.

    Examples:
        >>> tio.engine() in ("native", "python")
        True
    """
    return active().name
