"""Range requests on fsspec's HTTP session.

fsspec's own reads lose what arrived before a connection dropped, and return the wrong bytes from a
server that ignores Range. These use its session, and so its `storage_options`, but not its reads.
"""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fsspec.asyn import sync


class RangeIgnored(Exception):
    """The server answered a request for a part with the whole file."""


class Changed(Exception):
    """The file is not the one that was opened."""


def info(fs: Any, url: str) -> dict[str, Any]:
    """Describe a file as fsspec does. A signed URL allows no HEAD, so this asks for one byte."""

    async def run() -> dict[str, Any]:
        async with _request(fs, url, 0, 1) as response:
            if response.history and response.url.path.endswith("/"):
                return {"type": "directory"}
            size = 0 if response.status == 416 else _extent(response)[1]
            if size is None:
                size = sum([len(piece) async for piece in response.content.iter_any()])
            return {"type": "file", "size": size, "ETag": _tag(response)}

    return sync(fs.loop, run)  # type: ignore[no-any-return]


def get(
    fs: Any,
    url: str,
    start: int,
    stop: int,
    size: int,
    tag: str,
    receive: Callable[[bytes], object],
    accept_whole: bool = False,
) -> None:
    """Pass the bytes from `start` to `stop` to `receive` as they arrive.

    `size` and `tag` are what `info` found.
    """

    async def run() -> None:
        async with _request(fs, url, start, stop) as response:
            at, total = _extent(response)
            if response.status == 416 or total not in (None, size) or _tag(response) != tag:
                raise Changed
            # The beginning of a whole file is as good as a range.
            if at > start or (at < start and not accept_whole):
                raise RangeIgnored
            async for piece in response.content.iter_any():
                receive(piece[max(0, start - at) : stop - at])
                at += len(piece)
                if at >= stop:
                    return
            raise ConnectionError(f"the response ended at byte {at:,}")

    sync(fs.loop, run)


@asynccontextmanager
async def _request(fs: Any, url: str, start: int, stop: int) -> AsyncIterator[Any]:
    from aiohttp import ClientTimeout

    options = {"timeout": ClientTimeout(sock_connect=30, sock_read=60), **fs.kwargs}
    options["headers"] = options.get("headers", {}) | {
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    session = await fs.set_session()
    # A store may label a .gz file as gzip-encoded; its bytes are wanted as they are.
    async with session.get(fs.encode_url(url), auto_decompress=False, **options) as response:
        if response.status != 416:
            response.raise_for_status()
        yield response


def _extent(response: Any) -> tuple[int, int | None]:
    """Return where the body starts in the file, and the file's size."""
    if response.status != 206:
        return 0, response.content_length
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if match is None:
        raise OSError("the server sent a part without a usable Content-Range")
    return int(match[1]), int(match[2])


def _tag(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified", ""))
