"""What is particular to each kind of remote store. Any other of fsspec's is a plain `Store`."""

from ..files import StorageOptions
from .base import Store
from .gcs import Gcs
from .http import Web
from .hub import Hub
from .s3 import S3

_KINDS = {"http": Web, "https": Web, "s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}


def store_for(url: str, options: StorageOptions) -> Store:
    return _KINDS.get(url.partition("://")[0], Store)(url, options)
