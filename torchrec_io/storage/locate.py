"""From a path or a URL to a place."""

import os
import re

from .files import LocalPath, Location, StorageOptions, StrPath


def locate(path: StrPath, storage_options: StorageOptions = None) -> Location:
    text = os.fsdecode(path)
    if text.startswith("file://"):
        return LocalPath(text.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        from .remote import RemotePath  # fsspec is slow to import.

        return RemotePath.parse(text, storage_options)
    return LocalPath(text)
