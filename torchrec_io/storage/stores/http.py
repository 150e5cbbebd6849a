"""The store for http:// and https://, and range requests for other stores built on HTTP.

fsspec's own reads lose what arrived before a connection dropped, and return the wrong bytes from a
server that ignores Range. These use its session, and so its `storage_options`, but not its reads.
"""

import json
import re
import string
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeAlias
from urllib.parse import quote, unquote
from urllib.request import getproxies

from fsspec.asyn import sync

from .base import Info, Range, Store, mask, url_secrets

Response: TypeAlias = AbstractAsyncContextManager[Any]

_ERROR_BYTES = 1 << 14
_LONGEST_REASON = 1000


class Http(Store):
    extra, packages = "http", "aiohttp"

    def connect(self, options: dict[str, Any]) -> Any:
        # aiohttp would quote URLs anew, which breaks a signature.
        session = {"requote_redirect_url": False, **proxies(), **options.get("client_kwargs", {})}
        session["raise_for_status"] = _raise_refusal  # For fsspec's own requests, which list.
        return super().connect({**options, "encoded": True, "client_kwargs": session})

    def info(self, url: str) -> Info:
        async def run() -> Info:
            # A signed URL allows no HEAD, so this asks for one byte.
            async with self.get(url, {"Range": "bytes=0-0"}) as response:
                if response.history and response.url.path.endswith("/"):
                    return Info(True)
                size = 0 if response.status == 416 else _extent(response)[1]
                tag, endpoint = version_of(response)
            if size is None:
                async with self.get(url, {}) as response:
                    if (size := response.content_length) is None:
                        size = sum([len(piece) async for piece in response.content.iter_any()])
            return Info(False, size, ((endpoint, tag),) if tag else ())

        return sync(self.fs.loop, run)  # type: ignore[no-any-return]

    def listing(self, url: str) -> list[tuple[str, Info]]:
        path, separator, query = url.partition("?")
        own, found = unquote(path).rstrip("/"), []
        folder = _quote_url(f"{path.removesuffix('/')}/{separator}{query}")
        for entry in self.fs.ls(folder, detail=True):
            parent, _, name = entry["name"].partition("?")[0].rstrip("/").rpartition("/")
            if unquote(parent) == own:
                found.append((unquote(name), Info(entry["type"] == "directory")))
        return found

    def read(self, url: str, wanted: Range) -> None:
        sync(self.fs.loop, read, self.get(url, wanted.header), wanted, version_of)

    def write(self, url: str, content: bytes) -> None:
        raise PermissionError("HTTP is read-only")

    def get(self, url: str, headers: dict[str, str], **options: Any) -> Response:
        options = self.fs.kwargs | options
        options["headers"] = options.get("headers", {}) | {"Accept-Encoding": "identity"} | headers
        return request(self.fs.set_session, self.fs.encode_url(_quote_url(url)), options)


def proxies() -> dict[str, bool]:
    """Return the options with which an aiohttp session honours the proxy variables."""
    # Only if any are set, since aiohttp then looks up them and .netrc on every request.
    return {"trust_env": True} if getproxies().keys() - {"no"} else {}


@asynccontextmanager
async def request(get_session: Any, url: Any, options: dict[str, Any]) -> AsyncIterator[Any]:
    from aiohttp import ClientTimeout

    session = await get_session()
    options = {"timeout": ClientTimeout(sock_connect=30, sock_read=60), **options}
    options["raise_for_status"] = _raise_refusal
    # A store may label a .gz file as gzip-encoded; its bytes are wanted as they are.
    async with session.get(url, **{"auto_decompress": False, **options}) as response:
        yield response


async def _raise_refusal(response: Any) -> None:
    """Raise aiohttp's error for a failed request, with the reason that the server gives."""
    from aiohttp import ClientError, ClientResponseError

    if response.ok or response.status == 416:
        return
    sent, reason = response.request_info, response.headers.get("X-Error-Message")  # The Hub's.
    async with response:
        with suppress(ClientError, TimeoutError, zlib.error):  # The status still stands.
            reason = reason or await _reason_in_body(response.content)
    # A server may quote the request, and after a redirect its store has not seen the signature.
    secrets = [*url_secrets(str(sent.url)), *sent.headers.get("Authorization", "").split()[1:]]
    message = mask(f"{response.reason}: {reason}" if reason else response.reason, secrets)
    raise ClientResponseError(
        sent, response.history, status=response.status, message=message, headers=response.headers
    )


async def _reason_in_body(content: Any) -> str:
    """Return the message in an error's JSON, XML or plain text, or "" if it has no short one."""
    body = b""
    while len(body) < _ERROR_BYTES and (piece := await content.read(_ERROR_BYTES)):
        body += piece
    if body.startswith(b"\x1f\x8b"):
        body = zlib.decompressobj(wbits=31).decompress(body, _ERROR_BYTES)
    text = body.decode(errors="replace").strip()
    if text.startswith("<"):  # S3's other elements repeat the credentials. HTML has none of these.
        text = ": ".join(re.findall(r"<(?:Code|Message|Details)>([^<]*)", text))
    with suppress(ValueError, LookupError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    return text if len(text) <= _LONGEST_REASON else ""  # A cut could leave half of a secret.


async def read(pending: Response, wanted: Range, version: Callable[[Any], tuple[str, str]]) -> None:
    """Read a range from the response to a request that has its header."""
    async with pending as response:
        if response.status == 416:
            raise wanted.file.changed()
        at, size = _extent(response)
        wanted.validate(size, *version(response))
        await wanted.receive_body(response.content.readany, at)


def version_of(response: Any) -> tuple[str, str]:
    """Return the tag of the file that a response is from, and the endpoint that gave it."""
    for redirect in response.history:  # The Hub says here which content it redirects to.
        if tag := redirect.headers.get("X-Linked-ETag"):
            return tag, ""
    tag = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
    endpoint = str(response.url.with_query(None).with_user(None)) if response.history else ""
    return tag.removeprefix("W/"), endpoint  # Proxies weaken tags as they please.


def _quote_url(url: str) -> str:
    """Quote what a request cannot hold, such as a space, and leave the rest of a URL alone."""
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("/")
    path = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", path), string.punctuation)
    return f"{scheme}://{host if host.isascii() else host.encode('idna').decode()}{slash}{path}"


def _extent(response: Any) -> tuple[int, int | None]:
    """Return where the body starts in the file, and the file's size if the server gives it."""
    if response.status != 206:
        return 0, response.content_length
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
    if match is None:
        raise OSError("the server sent a part without a usable Content-Range")
    return int(match[1]), None if match[2] == "*" else int(match[2])
