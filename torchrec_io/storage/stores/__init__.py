"""A `Store` subclass for each remote protocol that needs one. Others use fsspec as it is."""

from ..files import StorageOptions
from .base import Store
from .gcs import Gcs
from .http import Http
from .hub import Hub
from .s3 import S3

_STORES = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}


def store_for(url: str, options: StorageOptions) -> Store:
    return _STORES.get(url.partition("://")[0], Store)(url, options)
