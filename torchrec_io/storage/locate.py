"""Turning a path or a URL into a `Location`, without importing fsspec for local files."""

import os
import re

from .files import LocalPath, Location, Source, StorageOptions, StrPath


def locate(path: StrPath, storage_options: StorageOptions = None) -> Location:
    text = os.fsdecode(path)
    if text.startswith("file://"):
        return LocalPath(text.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        from .remote import RemotePath  # fsspec is slow to import.

        return RemotePath.parse(text, storage_options)
    return LocalPath(text)


def apply_cache_option(shards: list[Source], cache: bool) -> None:
    """Validate a dataset's `cache=` option and, if it is set, give remote shards mirrors."""
    if cache not in (True, False, None):
        raise ValueError(
            f"cache must be True or False, not {cache!r}. TORCHREC_IO_CACHE chooses the folder."
        )
    if cache and any(shard.location.is_remote for shard in shards):
        from .remote import add_mirrors

        add_mirrors(shards)
