"""TFRecord files, read in place by PyTorch."""

from importlib import import_module as _import_module
from sys import modules as _modules
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .codec import engine
from .errors import CorruptRecordError, FeatureError, TFRecordError
from .features.audio import Audio
from .features.boxes import Boxes, Geometry
from .features.crop import Crop
from .features.encoded import Encoded
from .features.fixed import Fixed
from .features.hash import Hash
from .features.image import Image
from .features.infer import infer_features
from .features.origin import Origin
from .features.raw import Raw
from .features.sequences import FeatureList, VarLen
from .features.tensor import SerializedTensor
from .features.writer import TFRecordWriter
from .records.index.build import build_index

__all__ = [
    "Audio",
    "Boxes",
    "BucketSampler",
    "Collate",
    "CorruptRecordError",
    "Crop",
    "Encoded",
    "FeatureError",
    "FeatureList",
    "Fixed",
    "Geometry",
    "Hash",
    "Image",
    "Loader",
    "Mixture",
    "Origin",
    "Packed",
    "Ragged",
    "Raw",
    "SerializedTensor",
    "Steps",
    "TFRecordDataset",
    "TFRecordError",
    "TFRecordStream",
    "TFRecordWriter",
    "VarLen",
    "build_index",
    "engine",
    "infer_features",
    "rng",
]

if _TYPE_CHECKING:
    from .data import (
        BucketSampler,
        Collate,
        Loader,
        Mixture,
        Packed,
        Ragged,
        Steps,
        TFRecordDataset,
        TFRecordStream,
        rng,
    )
else:
    # These import torch, which takes seconds that the command line should not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(".data", __name__), name)

    def __dir__() -> list[str]:
        return __all__

    if _modules.get("torch"):  # Then it costs little, and `torch.load` gets to know `Ragged`.
        _import_module(".data", __name__)
