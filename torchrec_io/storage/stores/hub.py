"""The store for hf://: names and credentials from huggingface_hub, and bytes over plain HTTP.

`HfFileSystem` would read 5 MiB for each range, and ask the Hub, which limits rates, every time.
"""

import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from ..files import StorageOptions
from . import http
from .base import Info, Range, Store

_LISTING_SECONDS = 30


@dataclass
class _Listing:
    lock: threading.Lock = field(default_factory=threading.Lock)
    listed_at: float = float("-inf")
    entries: dict[str, Info] = field(default_factory=dict)


# A file's version is only in its folder's listing, which the files of one dataset share.
_listings: dict[tuple[Any, ...], _Listing] = {}


class Hub(Store):
    extra, packages = "hf", "huggingface_hub aiohttp"
    validator_fields = ("blob_id", "sha256", "xet_hash")

    def __init__(self, url: str, options: StorageOptions) -> None:
        super().__init__(url, options)
        self._http = http.Http("https://", None)
        self._not_before = time.monotonic()  # An older listing may be out of date.
        self._redirects: dict[str, str] = {}  # Each file's last redirect target.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_not_before": 0.0, "_redirects": {}}

    def connect(self, options: dict[str, Any]) -> Any:
        _ = self._http.fs  # So that a missing aiohttp shows now.
        return super().connect(options)

    def invalidate(self) -> None:
        self._not_before = time.monotonic()

    def info(self, url: str) -> Info:
        resolved = self.fs.resolve_path(url)
        # Older releases of huggingface_hub have only `path_in_repo`, which a bucket lacks.
        if not (resolved.path if hasattr(resolved, "path") else resolved.path_in_repo):
            return Info(True)
        folder, _, name = url.rpartition("/")
        if (info := self._entries(folder).get(name)) is None:
            raise FileNotFoundError(url)
        return info

    def listing(self, url: str) -> list[tuple[str, Info]]:
        return list(self._entries(url.removesuffix("/")).items())

    def _entries(self, folder: str) -> dict[str, Info]:
        key = os.getpid(), self.fs.endpoint, self.fs.token, folder
        listing = _listings.setdefault(key, _Listing())
        with listing.lock:
            now = time.monotonic()
            if listing.listed_at < max(self._not_before, now - _LISTING_SECONDS):
                listing.entries, listing.listed_at = self._list(folder), now
            return listing.entries

    def _list(self, folder: str) -> dict[str, Info]:
        own, prefix, entries = self.fs.resolve_path(folder).unresolve().rstrip("/"), "", {}
        for entry in self.fs.ls(folder, detail=True, refresh=True):
            parent, _, name = entry["name"].rpartition("/")
            if parent != own:
                continue
            info = self.parse_info(entry | {"sha256": getattr(entry.get("lfs"), "sha256", None)})
            if not info.is_folder:
                # Only once for the folder, since `url` searches the listing.
                prefix = prefix or self.fs.url(entry["name"]).rpartition("/")[0]
                info = info._replace(address=f"{prefix}/{quote(name)}")
            entries[name] = info
        return entries

    def read(self, url: str, wanted: Range) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        credentials = build_hf_headers(token=self.fs.token)
        if redirect := self._redirects.get(url):
            sent = credentials if redirect.startswith(f"{self.fs.endpoint}/") else {}
            try:
                # The target serves one version, which was checked when the Hub redirected.
                http.read(self._http.fs, lambda h: self._http.get(redirect, sent | h), wanted)
                return
            except Exception as error:
                if self.classify(error).kind is ConnectionError:
                    raise
                self._redirects.pop(url, None)  # Its signature has expired.

        @asynccontextmanager
        async def get(headers: dict[str, str]) -> AsyncIterator[Any]:
            async with self._http.get(url, credentials | headers) as response:
                yield response
                if any("X-Linked-ETag" in each.headers for each in response.history):
                    self._redirects[url] = str(response.url)

        http.read(self._http.fs, get, wanted, http.version_of)
