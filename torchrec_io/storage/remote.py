"""Remote paths and files: range reads, and noticing when a file changes."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from typing import TypeVar
from urllib.parse import quote, unquote

from ..codec.interface import Array
from ..errors import printable, warn
from . import cache
from .cache import quota
from .cache.mirror import BLOCK, Mirror, Sink, array_sink
from .discovery import naming
from .files import Location, Source, StorageOptions
from .stores.base import Info, Range, RangeIgnored, Store, UnknownVersion, bare_tag, without_user
from .stores.gcs import Gcs
from .stores.http import Http
from .stores.hub import Hub
from .stores.s3 import S3
from .threads import each_file, in_threads

_R = TypeVar("_R")

_STORES = {"http": Http, "https": Http, "s3": S3, "s3a": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub}
_REQUEST = 16 * BLOCK  # A longer read is split into concurrent requests of this size.
_REQUESTS_AT_ONCE = 8
_RECHECK_SECONDS = 60


class RemotePath(Location):
    """A URL in a `Store`."""

    is_remote = True

    def __init__(self, store: Store, url: str, query: str = "", info: Info | None = None) -> None:
        self.store, self._url, self._query = store, url, query
        self.url = url + query
        self._info = info  # From a listing, which saves a request.
        self.name = printable(without_user(url))
        self.basename = url.rpartition("/")[2]
        if isinstance(store, Http):
            self.basename = unquote(self.basename)

    @classmethod
    def parse(cls, url: str, options: StorageOptions) -> "RemotePath":
        if "::" in url.partition("://")[0]:
            raise ValueError("Chained fsspec URLs, with `::`, are not supported.")
        host = re.split("[/?#]", url.partition("://")[2])[0].rpartition("@")[2]
        if "@" in url and not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", host):
            raise ValueError("A URL's password has a `/`, `?` or `#`. Percent-encode it.")
        store = _STORES.get(url.partition("://")[0], Store)(url, options)
        # Outside HTTP, a question mark is a wildcard unless a name and a value follow it.
        query = re.search(r"\?.*" if isinstance(store, Http) else r"\?[\w-]+=.*", url)
        return cls(store, url[: query.start()], query[0]) if query else cls(store, url)

    @property
    def parent(self) -> "RemotePath":
        scheme, _, path = self._url.partition("://")
        return RemotePath(self.store, f"{scheme}://{path.rpartition('/')[0] or path}", self._query)

    def __truediv__(self, name: str) -> "RemotePath":
        return self._child(name, None)

    def _child(self, name: str, info: Info | None) -> "RemotePath":
        name = quote(name) if isinstance(self.store, Http) else name
        return RemotePath(self.store, f"{self._url.removesuffix('/')}/{name}", self._query, info)

    def stat(self, is_probe: bool = False) -> Info:
        return self.store.call(self.name, lambda: self.store.info(self.url), is_probe=is_probe)

    def open(self) -> Source | None:
        if not self.basename or ("*" in self._url and self._info is None):
            return None
        if (info := self._info) is None or info.size is None:
            info = self._unless_missing(
                lambda: self.stat(is_probe=True),
                "A store that may not be listed says the same of a file that it lacks.",
            )
        if info is None or info.is_folder:
            return None
        # Some tools mark a folder with an empty object of the same name.
        if info.size == 0 and self._info is None and not isinstance(self.store, Http):
            with suppress(OSError):
                if self.children():
                    return None
        return RemoteFile(self, info)

    def children(self) -> list[Location] | None:
        if "*" in self._url or (self._info and not self._info.is_folder):
            return None
        listing = self._unless_missing(
            lambda: self.store.call(self.name, lambda: self.store.listing(self.url)),
            "If it may be read but not listed, name the files, or use name@N.",
        )
        # If entries share a name, a file with content wins, then a folder over its empty marker.
        found = dict(sorted(listing or (), key=lambda e: (bool(e[1].size), e[1].is_folder)))
        found.pop("..", None)
        return [self._child(name, found[name]) for name in sorted(found)] or None

    def _unless_missing(self, request: Callable[[], _R], advice: str) -> _R | None:
        """Return `request()`, or None if nothing is here. `advice` is added to a refusal."""
        try:
            return request()
        except FileNotFoundError:
            return None
        except PermissionError as error:
            if naming.COUNTED.fullmatch(self.basename):  # `name@N` is no real file.
                return None
            raise PermissionError(f"{error}. {advice}") from None

    def write(self, content: bytes) -> None:
        try:
            self.store.call(self.name, lambda: self.store.write(self.url, content))
        except OSError as error:  # The caller says what was being done.
            raise type(error)(str(error).removeprefix(f"Cannot read {self.name}: ")) from None


class RemoteFile(Source):
    """A remote file, read by range requests that are checked against the opened version."""

    read_size = 1 << 23
    location: RemotePath

    def __init__(self, location: RemotePath, info: Info) -> None:
        # Indexes and mirrors store this version, so the validator is hashed in the store's form.
        validator = info.validators[0][1] if info.validators else ""
        version = int.from_bytes(hashlib.sha256(validator.encode()).digest()[:7])
        super().__init__(location, info.size or 0, version)
        self._info, self._checked_at = info, time.time()
        self._tags = {bare_tag(tag) for _, tag in info.validators}  # Accepted in responses.
        self._endpoints = {endpoint for endpoint, _ in info.validators}
        self._responses_have_tags = self._ignores_range = False
        self._session = os.urandom(8).hex()  # Workers inherit it, and so share a download.
        self._is_http = isinstance(location.store, Http)
        if self._is_http and any(self._endpoints):
            _ = self.fingerprint  # Read now, to recognise the file if a redirect leads elsewhere.

    @property
    def identity(self) -> str:
        # The name leaves out the query, which may be all that tells two URLs apart.
        return f"{self.name} {self.size} {self.fingerprint}"

    def check_unchanged(self) -> None:
        # Over HTTP, a stat would say no more than each response does.
        if not self._is_http and time.time() >= self._checked_at + _RECHECK_SECONDS:
            self._checked_at = time.time()
            self._revalidate()

    def _revalidate(self) -> None:
        if not self.location.stat().has_content_of(self._info):
            self._checked_at = 0  # So that no other read goes ahead.
            raise self.changed()

    def read_into(self, out: Array, offset: int) -> None:
        # Cached bytes are of the version that was opened, whatever has happened since.
        if not len(out) or (self.mirror and self.mirror.read_cached(out, offset)):
            return
        if not self._responses_have_tags:  # Otherwise the response's tag will show a change.
            self.check_unchanged()
        if not self._ignores_range:
            stop = offset + len(out)
            # Parts are cut at the mirror's block boundaries, so that none waits for another's lock.
            cuts = range(offset - offset % _REQUEST + _REQUEST, stop, _REQUEST)
            starts = [offset, *(cuts if len(out) > BLOCK else ())]
            parts = [(out[a - offset : b - offset], a) for a, b in pairwise([*starts, stop])]
            with suppress(RangeIgnored):
                in_threads(lambda part: self._fetch(*part), parts, _REQUESTS_AT_ONCE)
                return
            self._cache_whole_file()
        assert self.mirror is not None
        self.mirror.fetch(out, offset, partial(self._download, may_skip=True), self.size)

    def _fetch(self, out: Array, offset: int) -> None:
        if self.mirror:
            self.mirror.fetch(out, offset, self._download)
        else:
            self._download(offset, offset + len(out), array_sink(out))

    def _download(
        self, start: int, stop: int, sink: Sink, may_skip: bool = False, any_tag: bool = False
    ) -> None:
        tags = self._tags if self._tags and not any_tag else None
        wanted = Range(self, start, stop, tags, sink, may_skip)
        store, url = self.location.store, self._info.address or self.location.url

        def request() -> None:
            if wanted.at < stop:  # A connection can break after its last byte.
                store.read(url, wanted)

        with closing(wanted):
            while wanted.at < stop:
                version = None
                try:
                    store.call(self.name, request, lambda: wanted.at)
                except UnknownVersion as unknown:
                    version = unknown.args
                if version:  # Outside the handler, or an error's traceback would show a signed URL.
                    self._accept_version(*version)
        if wanted.has_tag:
            self._responses_have_tags, self._checked_at = True, time.time()

    def _accept_version(self, tag: str, endpoint: str) -> None:
        """Accept a response's unknown tag if the content is unchanged, and otherwise raise."""
        if not self._is_http:
            self.location.store.invalidate()
            self._revalidate()
        elif tag not in self._tags and (
            endpoint in self._endpoints or not self._has_same_fingerprint()
        ):
            raise self.changed()
        self._tags.add(tag)
        self._endpoints.add(endpoint)

    def _has_same_fingerprint(self) -> bool:
        """Compare the file's ends, which is all there is to go by when hosts tag it differently."""
        if self._fingerprint is None:  # Too late, unless `__init__` is reading it just now.
            return any(self._endpoints)

        def read(offset: int, size: int) -> bytes:
            pieces: list[bytes] = []
            stop = min(offset + size, self.size)
            self._download(offset, stop, pieces.append, may_skip=True, any_tag=True)
            return b"".join(pieces)

        return self.checksum_of_ends(read) == self._fingerprint

    def _cache_whole_file(self) -> None:
        """Switch to downloading the whole file into a mirror, since its server ignores Range."""
        if self.mirror is None:
            folder = cache.writable_entry(f"{self.location.url} download")
            # Where the server gives no version, an earlier download is not known to be current.
            version = f"{self.version:x}" if self._tags else f"once-{self._session}"
            self.mirror = Mirror(folder, version, self.size, quota.Tenant([folder]))
        self._ignores_range = True
        warn(
            f"The server of {self.name} ignores Range requests, so the whole file is downloaded "
            f"into {self.mirror.path.parent}."
        )


def add_mirrors(shards: Sequence[Source]) -> None:
    """Give each of one dataset's remote shards a mirror, which caches what is read."""
    quota.max_bytes()  # An invalid quota should raise now.
    files = [shard for shard in shards if isinstance(shard, RemoteFile)]
    identities = each_file(lambda file: file.identity, files, remote=True)
    try:
        folders = [cache.writable_entry(identity) for identity in identities]
    except OSError as error:
        warn(f"Nothing is cached: {error}")
        return
    tenant = quota.Tenant(folders)
    for file, folder in zip(files, folders, strict=True):
        file.mirror = file.mirror or Mirror(folder, f"{file.version:x}", file.size, tenant)
        cache.touch(folder)
    if unversioned := [file.name for file in files if not file._tags]:
        warn(
            f"The store of {unversioned[0]} gives no ETag or time, so cached bytes are taken to be "
            "current while a file's size and its first and last kilobyte stay the same."
        )
