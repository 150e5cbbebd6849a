"""Episodes as a dataset of steps."""

from .dataset import Steps

__all__ = ["Steps"]
