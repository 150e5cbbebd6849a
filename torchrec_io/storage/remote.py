"""Files behind a URL."""

import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TypeVar
from urllib.parse import quote, unquote

from ..codec.interface import Array
from ..errors import printable
from . import cache
from .cache import quota
from .cache.mirror import BLOCK, Mirror, Mirrors, filling
from .discovery import shard_names
from .files import Location, Source, StorageOptions
from .stores import store_for
from .stores.base import Info, Store, without_user
from .stores.http import Web
from .stores.ranges import Changed, Range, RangeIgnored, Sink, Stamp, Unfamiliar
from .threads import each_file, in_threads

_R = TypeVar("_R")

_REQUEST = 16 * BLOCK  # A longer read is split into concurrent requests of this size.
_REQUESTS_AT_ONCE = 8
_RECHECK_SECONDS = 60


class RemotePath(Location):
    is_remote = True

    def __init__(self, store: Store, url: str, query: str = "", info: Info | None = None) -> None:
        self.store, self._url, self._query = store, url, query
        self._info = info  # From a listing, which saves a request.
        self.name = printable(without_user(url))
        self.basename = url.rpartition("/")[2]
        if isinstance(store, Web):
            self.basename = unquote(self.basename)

    @classmethod
    def parse(cls, url: str, options: StorageOptions) -> "RemotePath":
        if "::" in url.partition("://")[0]:
            raise ValueError("Chained fsspec URLs, with `::`, are not supported.")
        host = re.split("[/?#]", url.partition("://")[2])[0].rpartition("@")[2]
        if "@" in url and not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", host):
            raise ValueError("A URL's password has a `/`, `?` or `#`. Percent-encode it.")
        store = store_for(url, options)
        # Outside HTTP, a question mark is a wildcard unless a name and a value follow it.
        query = re.search(r"\?.*" if isinstance(store, Web) else r"\?[\w-]+=.*", url)
        return cls(store, url[: query.start()], query[0]) if query else cls(store, url)

    @property
    def url(self) -> str:
        return self._url + self._query

    @property
    def parent(self) -> "RemotePath":
        scheme, _, path = self._url.partition("://")
        return RemotePath(self.store, f"{scheme}://{path.rpartition('/')[0] or path}", self._query)

    def __truediv__(self, name: str) -> "RemotePath":
        return self._child(name, None)

    def _child(self, name: str, info: Info | None) -> "RemotePath":
        name = quote(name) if isinstance(self.store, Web) else name
        return RemotePath(self.store, f"{self._url.removesuffix('/')}/{name}", self._query, info)

    def look(self, is_probe: bool = False) -> Info:
        return self.store.call(self.name, lambda: self.store.info(self.url), is_probe=is_probe)

    def open(self) -> Source | None:
        if not self.basename or ("*" in self._url and self._info is None):
            return None
        if (info := self._info) is None or info.size is None:
            info = self._unless_missing(
                lambda: self.look(is_probe=True),
                "A store that may not be listed says the same of a file that it lacks.",
            )
        if info is None or info.is_folder:
            return None
        # Some tools mark a folder with an empty object of the same name.
        if info.size == 0 and self._info is None and not isinstance(self.store, Web):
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
        # Of two with one name, a file with content wins, and then a folder over its empty marker.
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
            if shard_names.COUNTED.fullmatch(self.basename):  # `name@N` is no real file.
                return None
            raise PermissionError(f"{error}. {advice}") from None

    def write(self, content: bytes) -> None:
        try:
            self.store.call(self.name, lambda: self.store.write(self.url, content))
        except OSError as error:  # The caller says what was being done.
            raise type(error)(str(error).removeprefix(f"Cannot read {self.name}: ")) from None


class RemoteFile(Source):
    piece = 1 << 23
    location: RemotePath

    def __init__(self, location: RemotePath, info: Info) -> None:
        mark = info.marks[0][1] if info.marks else ""
        version = int.from_bytes(hashlib.sha256(mark.encode()).digest()[:7])
        super().__init__(location, info.size or 0, version)
        self._info, self._checked_at = info, time.time()
        self._tags = {value for _, value in info.marks}  # Those that a response may bear.
        self._places = {place for place, _ in info.marks}
        self._is_stamped = self._ignores_range = False
        self._session = os.urandom(8).hex()  # Workers inherit it, and so share a download.
        self._is_web = isinstance(location.store, Web)
        if self._is_web and any(self._places):
            _ = self.fingerprint  # To know the file by, if a later redirect leads elsewhere.

    @property
    def identity(self) -> str:
        # The name leaves out the query, which may be all that tells two URLs apart.
        return f"{self.name} {self.size} {self.fingerprint}"

    def check_unchanged(self) -> None:
        # Over HTTP, a look would say no more than each response does.
        if not self._is_web and time.time() >= self._checked_at + _RECHECK_SECONDS:
            self._checked_at = time.time()
            self._compare()

    def _compare(self) -> None:
        if not self.location.look().has_content_of(self._info):
            self._checked_at = 0  # So that no other read goes ahead.
            raise self.changed()

    def read_into(self, out: Array, offset: int) -> None:
        # What the cache has is of the version that was opened, whatever has happened since.
        if not len(out) or (self.mirror and self.mirror.recall(out, offset)):
            return
        if not self._is_stamped:  # Otherwise the response itself will tell.
            self.check_unchanged()
        if not self._ignores_range:
            stop = offset + len(out)
            # Parts meet where the mirror's blocks do, so that none waits for another.
            cuts = range(offset - offset % _REQUEST + _REQUEST, stop, _REQUEST)
            starts = [offset, *(cuts if len(out) > BLOCK else ())]
            parts = [(out[a - offset : b - offset], a) for a, b in pairwise([*starts, stop])]
            with suppress(RangeIgnored):
                in_threads(lambda part: self._fetch(*part), parts, _REQUESTS_AT_ONCE)
                return
            self._keep_whole()
        assert self.mirror is not None
        self.mirror.fetch(out, offset, partial(self._download, may_skip=True), self.size)

    def _fetch(self, out: Array, offset: int) -> None:
        if self.mirror:
            self.mirror.fetch(out, offset, self._download)
        else:
            self._download(offset, offset + len(out), filling(out))

    def _download(
        self, start: int, stop: int, sink: Sink, may_skip: bool = False, any_tag: bool = False
    ) -> None:
        tags = self._tags if self._tags and not any_tag else None
        wanted = Range(start, stop, self.size, tags, sink, may_skip)
        store, url = self.location.store, self._info.address or self.location.url

        def request() -> None:
            if wanted.at < stop:  # A connection can break after its last byte.
                store.read(url, wanted)

        try:
            while wanted.at < stop:
                try:
                    store.call(self.name, request, lambda: wanted.at)
                except Unfamiliar as unfamiliar:
                    self._confirm(*unfamiliar.args)
            if wanted.is_stamped:
                self._is_stamped, self._checked_at = True, time.time()
        except Changed:
            raise self.changed() from None
        finally:
            wanted.close()

    def _confirm(self, stamp: Stamp) -> None:
        """Accept a new stamp if the content is the same, and otherwise raise."""
        if not self._is_web:
            self.location.store.forget()
            self._compare()
        elif stamp.tag not in self._tags and (stamp.place in self._places or not self._same_ends()):
            raise self.changed() from None
        self._tags.add(stamp.tag)
        self._places.add(stamp.place)

    def _same_ends(self) -> bool:
        """Mirror sites tag the same file differently, so its ends are all there is to go by."""
        if self._fingerprint is None:  # Unless it is only now being read, it is too late.
            return any(self._places)

        def read(offset: int, size: int) -> bytes:
            pieces: list[bytes] = []
            stop = min(offset + size, self.size)
            self._download(offset, stop, pieces.append, may_skip=True, any_tag=True)
            return b"".join(pieces)

        return self.checksum_of_ends(read) == self._fingerprint

    def _keep_whole(self) -> None:
        """Keep the file in the cache, since its server sends only whole files."""
        if self.mirror is None:
            folder = cache.writable_entry(f"{self.location.url} download")
            # Where the server gives no version, an earlier download is not known to be current.
            version = f"{self.version:x}" if self._tags else f"once-{self._session}"
            self.mirror = Mirror(folder, version, self.size, Mirrors([folder]))
        self._ignores_range = True
        warnings.warn(
            f"The server of {self.name} ignores Range requests, so the whole file is downloaded "
            f"into {self.mirror.path.parent}.",
            stacklevel=1,
        )


def add_mirrors(shards: Sequence[Source]) -> None:
    """Have one dataset's remote shards keep what is read of them."""
    quota.bound()  # A mistake in it should show now.
    files = [shard for shard in shards if isinstance(shard, RemoteFile)]
    identities = each_file(lambda file: file.identity, files, remote=True)
    try:
        folders = [cache.writable_entry(identity) for identity in identities]
    except OSError as error:
        warnings.warn(f"Nothing is cached: {error}", stacklevel=1)
        return
    family = Mirrors(folders)
    for file, folder in zip(files, folders, strict=True):
        file.mirror = file.mirror or Mirror(folder, f"{file.version:x}", file.size, family)
        cache.touch(folder)
    if unmarked := [file.name for file in files if not file._tags]:
        warnings.warn(
            f"The store of {unmarked[0]} gives no ETag or time, so cached bytes are taken to be "
            "current while a file's size and its first and last kilobyte stay the same.",
            stacklevel=1,
        )
