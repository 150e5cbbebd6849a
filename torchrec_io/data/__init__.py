"""The PyTorch side: datasets, order, sharding, collation, and the way to the device."""

from ..features.calls import rng as rng
from ..plan import order as order  # tests/golden, which never changes, looks for it here.
from .batch.collate import Collate as Collate
from .dataset import TFRecordDataset as TFRecordDataset
from .loading.loader import Loader as Loader
from .mixture import Mixture as Mixture
from .packed import Packed as Packed
from .ragged import Ragged as Ragged
from .samplers import BucketSampler as BucketSampler
from .steps.dataset import Steps as Steps
from .stream import TFRecordStream as TFRecordStream
