"""Files behind an fsspec URL."""

import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

import fsspec
import fsspec.asyn
import numpy as np

from ..codec.interface import Array
from ..errors import printable
from . import cache
from .stores import http
from .files import LocalFile, LocalPath, Location, Source, StorageOptions
from .threads import in_threads

_R = TypeVar("_R")

ATTEMPTS = 6
"""How many requests in a row may fail without bringing a byte."""
_FIRST_WAIT = 0.1
_REQUEST = 1 << 22  # A longer read is split into concurrent requests of this size.
_RECHECK_SECONDS = 60
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "LastModified", "mtime", "updated", "created")

# Clients that a fork inherited. Their event loop is gone, so they must not even be finalised.
_inherited: list[Any] = []


class _Store:
    """An fsspec client, made anew in each process, and the one place that calls it."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url, self._options = url, dict(options or {})
        self.protocol = url.partition("://")[0]
        self.is_http = self.protocol in ("http", "https")
        self._client: tuple[int, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    @property
    def fs(self) -> Any:
        if self._client is None or self._client[0] != os.getpid():
            if self._client is not None:
                _inherited.append(self._client)
            self._client = os.getpid(), self._connect()
        return self._client[1]

    def _connect(self) -> Any:
        # Older releases of fsspec keep their event loop across a fork, though its thread is gone.
        if (thread := fsspec.asyn.iothread[0]) and not thread.is_alive():
            fsspec.asyn.reset_lock()
        # A listing that fsspec remembers would hide a file that has changed.
        options = {"use_listings_cache": False, **self._options}
        if self.protocol == "s3":
            options["config_kwargs"] = {"max_pool_connections": 64} | options.get(
                "config_kwargs", {}
            )
        try:
            return fsspec.core.url_to_fs(self._url, **options)[0]
        except ImportError as error:
            package = _PACKAGES.get(self.protocol)
            advice = f"Run `pip install {package}`." if package else str(error)
            raise ImportError(f"Reading {self.protocol}:// needs a backend. {advice}") from None

    def call(
        self, name: str, request: Callable[[Any], _R], progress: Callable[[], int] = lambda: 0
    ) -> _R:
        """Return `request(fs)`, trying again after a dropped connection or a server error."""
        fs, failures, done = self.fs, 0, progress()
        while True:
            try:
                return request(fs)
            except (http.RangeIgnored, http.Changed, MemoryError):
                raise
            except Exception as error:
                kind, detail = _classify(error), self._scrub(f"{type(error).__name__}: {error}")
            # Raised out here, an error does not carry the original, which may quote a signed URL.
            if kind is not ConnectionError:
                raise kind(f"Cannot read {name}: {detail}")
            failures, done = (0 if progress() > done else failures + 1), progress()
            if failures == ATTEMPTS:
                raise kind(f"Gave up on {name} after {ATTEMPTS} attempts: {detail}")
            time.sleep(_FIRST_WAIT * 2 ** (failures - 1) if failures else 0)

    def _scrub(self, text: str) -> str:
        text = re.sub(r"\?[^\s'\"]*", "", _without_user(text))
        secrets = [value for _, value in parse_qsl(self._url.partition("?")[2])]
        for secret in sorted([*secrets, *_strings(self._options)], key=len, reverse=True):
            if len(secret) >= 6:
                text = text.replace(secret, "***")
        return printable(text)


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _without_user(text: str) -> str:
    return re.sub(r"://[^/]*@", "://", text)


def _classify(error: BaseException) -> type[OSError]:
    """Return the error to raise for what a backend raised. Only ConnectionError is tried again."""
    cause: BaseException | None = error
    while cause is not None:  # fsspec reports any failure of an HTTP request as a missing file.
        status = getattr(cause, "status", None) or getattr(cause, "code", None)
        if isinstance(response := getattr(cause, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= 400:
            if status >= 500 or status in (408, 429):
                return ConnectionError
            known = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
            return known.get(status, OSError)
        # Each backend has its own classes for these, and most are no OSError.
        names = " ".join(kind.__name__ for kind in type(cause).__mro__)
        if re.search("Connection|Timeout|Payload|Incomplete|Disconnected|Streaming", names):
            return ConnectionError
        cause = cause.__cause__
    return next((k for k in (FileNotFoundError, PermissionError) if isinstance(error, k)), OSError)


class RemotePath(Location):
    is_remote = True

    def __init__(self, store: _Store, url: str, query: str = "", info: Any = None) -> None:
        self.store, self._url, self._query = store, url, query
        self._info = info  # From a listing, which saves a request.
        self.name = printable(_without_user(url))
        self.basename = url.rpartition("/")[2]
        if store.is_http:
            self.basename = unquote(self.basename)

    @classmethod
    def parse(cls, url: str, options: StorageOptions) -> "RemotePath":
        if "::" in url.partition("://")[0]:
            raise ValueError("Chained fsspec URLs, with `::`, are not supported.")
        host = re.split("[/?#]", url.partition("://")[2])[0].rpartition("@")[2]
        if "@" in url and not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", host):
            raise ValueError("A URL's password has a `/`, `?` or `#`. Percent-encode it.")
        store = _Store(url, options)
        # Outside HTTP, a question mark is a wildcard unless a name and a value follow it.
        query = re.search(r"\?.*" if store.is_http else r"\?[\w-]+=.*", url)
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

    def _child(self, name: str, info: Any) -> "RemotePath":
        name = quote(name) if self.store.is_http else name
        return RemotePath(self.store, f"{self._url.removesuffix('/')}/{name}", self._query, info)

    def open(self) -> Source | None:
        if not self.basename or ("*" in self._url and self._info is None):
            return None
        try:
            if self.store.is_http:
                info = self.store.call(self.name, lambda fs: http.info(fs, self.url))
            else:
                info = self._info or self.store.call(self.name, lambda fs: fs.info(self.url))
        except FileNotFoundError:
            return None
        if info["type"] == "directory":
            return None
        return RemoteFile(self, info)

    def children(self) -> list[Location] | None:
        if "*" in self._url or (self._info and self._info["type"] != "directory"):
            return None
        folder = self._url.removesuffix("/") + "/" * self.store.is_http + self._query
        try:
            listing = self.store.call(self.name, lambda fs: fs.ls(folder, detail=True))
        except FileNotFoundError:
            return None
        own, children = self.store.fs._strip_protocol(self._url).strip("/"), {}
        for info in listing:
            path = info["name"].partition("?")[0] if self.store.is_http else info["name"]
            parent, _, name = path.strip("/").rpartition("/")
            if parent == own and name != "..":
                name = unquote(name) if self.store.is_http else name
                children[name] = self._child(name, info)
        return [children[name] for name in sorted(children)] or None

    def write(self, content: bytes) -> None:
        if self.store.is_http:
            raise PermissionError("HTTP is read-only")
        self.store.call(self.name, lambda fs: fs.makedirs(self.parent.url, exist_ok=True))
        self.store.call(self.name, lambda fs: fs.pipe_file(self.url, content))


class RemoteFile(Source):
    piece = 1 << 23
    location: RemotePath

    def __init__(self, location: RemotePath, info: dict[str, Any]) -> None:
        self._tag_field = next((field for field in _VERSION_FIELDS if info.get(field)), "")
        self._tag = str(info.get(self._tag_field, ""))
        version = int.from_bytes(hashlib.sha256(self._tag.encode()).digest()[:7])
        super().__init__(location, info["size"], version)
        self._checked_at = time.time()
        # Where the server gives no version, an earlier download is not known to be current.
        self._copy_name = f"copy-{version:x}" if self._tag else f"once-{os.urandom(8).hex()}"
        self._copy: LocalFile | None = None

    @property
    def identity(self) -> str:
        # The name leaves out the query, which may be all that tells two URLs apart.
        return f"{self.name} {self.size} {self.fingerprint}"

    def check_unchanged(self) -> None:
        # Over HTTP, every response says which version it is of.
        if self.location.store.is_http or time.time() < self._checked_at + _RECHECK_SECONDS:
            return
        self._checked_at = time.time()
        now = self.location.store.call(self.name, lambda fs: fs.info(self.location.url))
        if (now["size"], str(now.get(self._tag_field, self._tag))) != (self.size, self._tag):
            raise self.changed()

    def read_into(self, out: Array, offset: int) -> None:
        self.check_unchanged()
        if self._copy:
            with suppress(FileNotFoundError):  # The cache may have been cleared.
                self._copy.read_into(out, offset)
                return
        else:
            with suppress(http.RangeIgnored):
                starts = range(0, len(out), _REQUEST)
                in_threads(lambda at: self._fetch(out[at : at + _REQUEST], offset + at), starts, 8)
                return
        self._download().read_into(out, offset)

    def _fetch(self, out: Array, offset: int) -> None:
        done, step = 0, len(out)

        def receive(piece: bytes) -> None:
            nonlocal done
            out[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
            done += len(piece)

        def request(fs: Any) -> None:
            nonlocal step
            url, stop = self.location.url, offset + len(out)
            if self.location.store.is_http:
                return http.get(fs, url, offset + done, stop, self.size, self._tag, receive)
            # Other backends deliver a range whole or not at all, so a failure halves the next.
            size, step = step, max(step // 2, 1 << 14)
            while done < len(out):
                end = min(offset + done + size, stop)
                piece = fs.cat_file(url, start=offset + done, end=end)
                if len(piece) != end - offset - done:
                    raise http.Changed
                receive(piece)
            return None

        self._call(request, lambda: done)

    def _call(self, request: Callable[[Any], None], progress: Callable[[], int]) -> None:
        try:
            self.location.store.call(self.name, request, progress)
        except http.Changed:
            raise self.changed() from None

    def _download(self) -> LocalFile:
        """Copy the file into the cache, since its server sends only whole files."""
        folder = cache.writable_entry(f"{self.location.url} download")
        location = LocalPath(str(folder / self._copy_name))
        with cache.locked(folder):
            if location.open() is None:
                for outdated in folder.glob("copy-*"):
                    outdated.unlink(missing_ok=True)
                warnings.warn(
                    f"The server of {self.name} ignores Range requests, so the whole file is "
                    f"downloaded into {folder}.",
                    stacklevel=1,
                )
                with cache.replacing(folder / location.basename) as file:
                    url, size = self.location.url, self.size
                    self._call(
                        lambda fs: http.get(
                            fs, url, file.tell(), size, size, self._tag, file.write, True
                        ),
                        file.tell,
                    )
        # Another process may download the same version again, so its time is not compared.
        self._copy = LocalFile(location, self.size, -1)
        return self._copy
