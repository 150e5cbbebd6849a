"""The store for hf://: names and credentials from huggingface_hub, and bytes over plain HTTP.

`HfFileSystem` would read 5 MiB for each range, and ask the Hub, which limits rates, every time.
"""

import os
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from fsspec.asyn import sync

from ..files import StorageOptions
from . import http
from .base import Info, Range, Store

_LISTING_SECONDS = 30
_MAX_REDIRECTS = 10


class _Link(NamedTuple):
    """The URL from which the Hub says to download a file."""

    url: str
    tag: str
    """The one version that it serves, or "" if each response must say."""


# A file's version is only in its folder's listing, which the files of one dataset share.
_listings: dict[tuple[Any, ...], tuple[float, dict[str, Info]]] = {}  # Each with its time.
# So that one thread of a process asks the Hub for a listing or a link, and the others wait for it.
_locks: dict[tuple[Any, ...], threading.Lock] = {}


class Hub(Store):
    extra, packages = "hf", "huggingface_hub aiohttp"
    validator_fields = ("blob_id", "sha256", "xet_hash")

    def __init__(self, url: str, options: StorageOptions) -> None:
        super().__init__(url, options)
        self._http = http.Http("https://", None)
        self._not_before = time.monotonic()  # An older listing may be out of date.
        self._links: dict[str, _Link] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_not_before": 0.0, "_links": {}}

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
        with _locks.setdefault(key, threading.Lock()):
            now = time.monotonic()
            oldest = max(self._not_before, now - _LISTING_SECONDS)
            if key not in _listings or _listings[key][0] < oldest:
                _listings[key] = now, self._list(folder)
            return _listings[key][1]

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
        if known := self._links.get(url):
            try:
                return self._read_link(known, wanted)
            except Exception as error:  # Short of an outage, the link has probably expired.
                if self.classify(error).kind is ConnectionError:
                    raise
        with _locks.setdefault((os.getpid(), url), threading.Lock()):
            if self._links.get(url) is known:  # Otherwise another thread has just resolved it.
                self._links[url] = sync(self._http.fs.loop, self._resolve, url)
        return self._read_link(self._links[url], wanted)

    async def _resolve(self, url: str) -> _Link:
        """Ask the Hub for a file's link, with no Range: the link would serve that range alone."""
        # `get_hf_file_metadata` asks for Xet's metadata, which comes without a link.
        for _ in range(_MAX_REDIRECTS):
            async with self._request(url, {}, allow_redirects=False) as response:
                if "Location" not in response.headers:
                    break  # The Hub serves the file itself. Its body is left unread.
                url = urljoin(url, response.headers["Location"])
                tag = response.headers.get("X-Linked-ETag", "")
            if tag or "/resolve/" not in urlsplit(url).path:  # Else the repository has moved.
                return _Link(url, tag)
        return _Link(url, "")

    def _read_link(self, link: _Link, wanted: Range) -> None:
        version_of = (lambda _: (link.tag, "")) if link.tag else http.version_of
        pending = self._request(link.url, wanted.header)
        sync(self._http.fs.loop, http.read, pending, wanted, version_of)

    def _request(self, url: str, headers: dict[str, str], **options: Any) -> http.Response:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if url.startswith(f"{self.fs.endpoint}/"):  # The token is for the Hub, not for its CDN.
            headers = build_hf_headers(token=self.fs.token) | headers
        return self._http.get(url, headers, **options)
