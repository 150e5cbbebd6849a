"""The PyTorch side: datasets, order, sharding, collation, and the way to the device."""

from ..plan import order as order  # tests/golden, which never changes, looks for it here.
from .batch.collate import Collate
from .dataset import TFRecordDataset
from .loading.loader import Loader
from .mixture import Mixture
from .ragged import Ragged
from .randomness import rng
from .steps import Steps
from .stream import TFRecordStream

__all__ = [
    "Collate",
    "Loader",
    "Mixture",
    "Ragged",
    "Steps",
    "TFRecordDataset",
    "TFRecordStream",
    "rng",
]
