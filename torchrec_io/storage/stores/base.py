"""A store behind an fsspec client, and the one place that calls it."""

import os
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import fsspec
import fsspec.asyn

from ...errors import printable
from ..files import StorageOptions
from . import failures
from .ranges import Changed, Range, WrongAnswer

_R = TypeVar("_R")

# A forked child must not even finalise its parent's clients: they share sockets with the parent.
_clients: dict[int, Any] = {}


class Info(NamedTuple):
    """What a store says about a name."""

    is_folder: bool
    size: int | None = None
    """None where a listing does not say."""
    marks: tuple[tuple[str, str], ...] = ()
    """Fields that change with the content, and their values; the most telling first."""
    address: str = ""
    """Where the bytes are served, if not at the file's URL."""

    def has_content_of(self, other: "Info") -> bool:
        # A listing and a look at one file need not give the same fields.
        theirs = dict(other.marks)
        same = (value == theirs[field] for field, value in self.marks if field in theirs)
        return self.size == other.size and next(same, True)


class Store:
    """Subclasses override what their client does badly. The client is made anew in each process."""

    extra: ClassVar[str | None] = None
    """The extra of ours that installs the client."""
    packages: ClassVar[str] = ""
    mark_fields: ClassVar[tuple[str, ...]] = (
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
        return self.described(self.fs.info(url))

    def forget(self) -> None:
        """Have the next `info` ask the store, where it would answer from memory."""

    def listing(self, url: str) -> list[tuple[str, Info]]:
        """Return the name and description of all that is directly in a folder."""
        own, found = self.fs._strip_protocol(url).strip("/"), []
        for entry in self.fs.ls(url, detail=True):
            parent, _, name = entry["name"].strip("/").rpartition("/")
            if parent == own:
                found.append((name, self.described(entry)))
        return found

    def read(self, url: str, wanted: Range) -> None:
        # A range comes whole or not at all, so a failure halves the next.
        step, wanted.step = wanted.step, max(wanted.step // 2, 1 << 14)
        while wanted.at < wanted.stop:
            end = min(wanted.at + step, wanted.stop)
            piece = self.fs.cat_file(url, start=wanted.at, end=end)
            if len(piece) != end - wanted.at:
                raise Changed
            wanted.receive(piece)

    def write(self, url: str, content: bytes) -> None:
        self.fs.makedirs(self.fs._parent(url), exist_ok=True)
        self.fs.pipe_file(url, content)

    def described(self, entry: dict[str, Any]) -> Info:
        marks = tuple((name, _text(entry[name])) for name in self.mark_fields if entry.get(name))
        return Info(entry["type"] == "directory", int(entry.get("size") or 0), marks)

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
                raise self._missing(error) from None
            self._client = os.getpid(), _clients.setdefault(id(client), client)
        return self._client[1]

    def _missing(self, error: ImportError) -> ImportError:
        advice = f"Run `pip install {self.packages}`, or install torchrec_io[{self.extra}]."
        protocol = self._url.partition("://")[0]
        return ImportError(
            f"Reading {protocol}:// needs a backend. {advice if self.extra else error}"
        )

    def call(
        self,
        name: str,
        request: Callable[[], _R],
        progress: Callable[[], int] = lambda: 0,
        is_probe: bool = False,
    ) -> _R:
        """Return `request()`, waiting out dropped connections, server errors and rate limits."""
        _ = self.fs  # An option that the client refuses is no failure of the store.
        outage, done = failures.Outage(name), progress()
        while True:
            try:
                result = request()
                self._has_answered = True
                return result
            except (WrongAnswer, MemoryError, ImportError):
                raise
            except Exception as error:
                failure = self.classify(error)
                detail = self._scrub(f"{type(error).__name__}: {error}")
            self._has_answered |= failure.status is not None
            # Raised out here, an error does not carry the original, which may quote a signed URL.
            if failure.kind is not ConnectionError:
                raise failure.kind(f"Cannot read {name}: {detail}")
            if progress() != done:
                outage, done = failures.Outage(name), progress()
                continue
            # The host may be misspelt. And some servers answer 500 for a file that they lack.
            is_doubtful = not self._has_answered or (failure.status == 500 and is_probe)
            patience = failures.BRIEF_PATIENCE if is_doubtful else failures.PATIENCE
            outage.wait(failure, patience, detail)

    def classify(self, error: Exception) -> failures.Failure:
        return failures.classify(error)

    def _scrub(self, text: str) -> str:
        text = re.sub(r"\?[^\s'\"]*", "", without_user(text))
        secrets = [value for _, value in parse_qsl(self._url.partition("?")[2])]
        for secret in sorted([*secrets, *_strings(self._options)], key=len, reverse=True):
            if len(secret) >= 6:
                text = text.replace(secret, "***")
        return printable(text)


def _text(value: object) -> str:
    """A listing and a look at one file may give the same time in different types."""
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
    return re.sub(r"://[^/]*@", "://", text)
