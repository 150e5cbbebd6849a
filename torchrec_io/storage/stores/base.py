"""`Store`, which reaches files through an fsspec client with retries, and its range requests."""

import os
import re
import threading
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote, unquote_plus

import fsspec
import fsspec.asyn

from ...errors import CorruptRecordError, printable
from ..cache.mirror import Sink
from ..files import Source, StorageOptions
from . import failures

_R = TypeVar("_R")

# A forked child must not even finalise its parent's clients: they share sockets with the parent.
_clients: dict[int, Any] = {}


def bare_tag(tag: str) -> str:
    """Return a validator in the form in which it is compared: without an ETag's `W/` and quotes."""
    # Proxies weaken tags as they please, and some listings leave out the quotes.
    return tag.removeprefix("W/").strip('"')


class RangeIgnored(Exception):
    """The server answered a request for a part with the whole file."""


class UnknownVersion(Exception):
    """A response has the new tag and endpoint in `args`. The content may still be the same."""


@dataclass
class Range:
    """Part of a file, being downloaded into a sink. After a failure, a retry resumes from `at`."""

    file: Source
    at: int
    stop: int
    _tags: Container[str] | None
    _sink: Sink | None
    may_skip: bool
    """Whether to read through a whole file, if that is all that the server sends."""
    has_tag: bool = False

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self.step = self.stop - self.at
        """How much to ask for at once, of a backend that delivers all or nothing."""

    @property
    def header(self) -> dict[str, str]:
        """The HTTP header that asks for the rest of the range."""
        return {"Range": f"bytes={self.at}-{self.stop - 1}"}

    def validate(self, size: int | None, tag: str, endpoint: str = "") -> None:
        """Raise unless a response's file size and tag, such as an ETag, are the opened file's.

        `endpoint` is the URL that redirects led to. Tags from different ones cannot be compared.
        """
        if size not in (None, self.file.size):
            raise self.file.changed()
        if tag and self._tags is not None and bare_tag(tag) not in self._tags:
            raise UnknownVersion(bare_tag(tag), endpoint)
        self.has_tag = bool(tag)

    def receive(self, piece: bytes) -> None:
        with self._lock:
            if self._sink is None:
                raise InterruptedError
            piece = piece[: self.stop - self.at]
            self._sink(piece)
            self.at += len(piece)

    async def receive_body(self, read: Callable[[], Awaitable[bytes]], start: int) -> None:
        """Take the rest of the range from a response whose body begins at byte `start`."""
        # The beginning of a whole file is as good as a range.
        if start > self.at or (start < self.at and not self.may_skip):
            raise RangeIgnored
        while self.at < self.stop:
            if not (piece := await read()):
                raise ConnectionError(f"the response ended at byte {start:,}")
            self.receive(piece[self.at - start :])
            start += len(piece)

    def close(self) -> None:
        """Detach the sink, since a request on fsspec's thread outlives a Ctrl-C."""
        with self._lock:
            self._sink = None


class Info(NamedTuple):
    """A store's metadata for a file or a folder."""

    is_folder: bool
    size: int | None = None
    """None where a listing does not say."""
    validators: tuple[tuple[str, str], ...] = ()
    """Fields that change with the content, such as an ETag, and their values; best first."""
    address: str = ""
    """Where the bytes are served, if not at the file's URL."""

    def has_content_of(self, other: "Info") -> bool:
        # A listing and a stat of one file need not give the same fields.
        theirs = {field: bare_tag(value) for field, value in other.validators}
        same = (bare_tag(tag) == theirs[field] for field, tag in self.validators if field in theirs)
        return self.size == other.size and next(same, True)


class Store:
    """A remote file system, reached through an fsspec client that each process makes anew.

    Subclasses override what their client does badly.
    """

    extra: ClassVar[str | None] = None
    """The torchrec_io extra that installs the client."""
    packages: ClassVar[str] = ""
    validator_fields: ClassVar[tuple[str, ...]] = (
        *("ETag", "etag", "generation"),
        *("LastModified", "last_modified", "mtime", "updated", "created"),
    )

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url, self._options = url, dict(options or {})
        self._client: tuple[int, Any] | None = None
        self._has_answered = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    def connect(self, options: dict[str, Any]) -> Any:
        return fsspec.core.url_to_fs(self._url, **options)[0]

    def info(self, url: str) -> Info:
        return self.parse_info(self.fs.info(url))

    def invalidate(self) -> None:
        """Drop cached metadata, so that the next `info` asks the store."""

    def listing(self, url: str) -> list[tuple[str, Info]]:
        """Return the name and metadata of everything directly in a folder."""
        own, found = self.fs._strip_protocol(url).strip("/"), []
        for entry in self.fs.ls(url, detail=True):
            parent, _, name = entry["name"].strip("/").rpartition("/")
            if parent == own:
                found.append((name, self.parse_info(entry)))
        return found

    def read(self, url: str, wanted: Range) -> None:
        # `cat_file` delivers all or nothing, so the attempt after a failure asks for half as much.
        step, wanted.step = wanted.step, max(wanted.step // 2, 1 << 14)
        while wanted.at < wanted.stop:
            end = min(wanted.at + step, wanted.stop)
            piece = self.fs.cat_file(url, start=wanted.at, end=end)
            if len(piece) != end - wanted.at:
                raise wanted.file.changed()
            wanted.receive(piece)

    def write(self, url: str, content: bytes) -> None:
        self.fs.makedirs(self.fs._parent(url), exist_ok=True)
        self.fs.pipe_file(url, content)

    def parse_info(self, entry: dict[str, Any]) -> Info:
        validators = tuple(
            (name, _normalise(entry[name])) for name in self.validator_fields if entry.get(name)
        )
        return Info(entry["type"] == "directory", int(entry.get("size") or 0), validators)

    @property
    def fs(self) -> Any:
        if self._client is None or self._client[0] != os.getpid():
            # Older releases of fsspec keep their event loop across a fork, without its thread.
            if (thread := fsspec.asyn.iothread[0]) and not thread.is_alive():
                fsspec.asyn.reset_lock()
            try:
                # A listing that fsspec remembers would hide a file that has changed.
                client = self.connect({"use_listings_cache": False, **self._options})
            except ImportError as error:
                protocol = self._url.partition("://")[0]
                cure = f"Run `pip install {self.packages}`, or install torchrec_io[{self.extra}]."
                advice = cure if self.extra else error
                raise ImportError(f"Reading {protocol}:// needs a backend. {advice}") from None
            self._client = os.getpid(), _clients.setdefault(id(client), client)
        return self._client[1]

    def call(
        self,
        name: str,
        request: Callable[[], _R],
        progress: Callable[[], int] = lambda: 0,
        is_probe: bool = False,
    ) -> _R:
        """Return `request()`, retrying dropped connections, server errors and rate limits.

        The back-off restarts whenever `progress()` changes. `is_probe` says that the file `name`
        may well not exist.
        """
        if not self._has_answered:
            _ = self.fs  # An option that the client refuses is not an outage.
        outage, done = failures.Outage(name), progress()
        while True:
            try:
                _ = self.fs  # A worker connects anew, which may need a token.
                result = request()
                self._has_answered = True
                return result
            except (RangeIgnored, UnknownVersion, CorruptRecordError, MemoryError, ImportError):
                raise
            except Exception as error:
                failure = self.classify(error)
                detail = self._redact(failures.describe(error))
            self._has_answered |= failure.status not in (None, 401)
            # Raise outside the handler, so as not to chain an error that may quote a signed URL.
            if failure.kind is not ConnectionError:
                raise failure.kind(f"Cannot read {name}: {detail}")
            if progress() != done:
                outage, done = failures.Outage(name), progress()
                continue
            # The host may be misspelt. And some servers answer 500 for a file that they lack.
            may_be_mistake = not self._has_answered or (failure.status == 500 and is_probe)
            short = failures.SIGN_IN_TIMEOUT if failure.status == 401 else failures.SHORT_TIMEOUT
            outage.wait(failure, short if may_be_mistake else failures.TIMEOUT, detail)

    def classify(self, error: Exception) -> failures.Failure:
        return failures.classify(error)

    def _redact(self, text: str) -> str:
        """Remove credentials, URL queries and option values from an error message."""
        text = re.sub(r"\?[^\s'\"]*", "", without_user(text))
        return printable(mask(text, [*url_secrets(self._url), *_strings(self._options)]))


def url_secrets(url: str) -> list[str]:
    """Return a URL's password and query values, both quoted and unquoted."""
    found = re.findall(r"://[^/:]*:([^/]*)@", url) + re.findall(r"[?&][^=&]*=([^&]*)", url)
    return [*found, *map(unquote, found), *map(unquote_plus, found)]


def mask(text: str, secrets: list[str]) -> str:
    """Replace each of `secrets` in a text, except those short enough to occur by chance."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 6:
            text = text.replace(secret, "***")
    return text


def _normalise(value: object) -> str:
    """Return a validator as text. A listing and a stat may give one time in different types."""
    if isinstance(value, datetime):
        value = value.timestamp()
    return str(float(value) if isinstance(value, int) and value < 2**53 else value)


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def without_user(text: str) -> str:
    """Remove the user name and password from every URL in a text."""
    return re.sub(r"://[^/]*@", "://", text)
