"""The store for gs://, which uses gcsfs's credentials, session and listings."""

import re
from typing import Any

from fsspec.asyn import sync

from . import failures, http
from .base import Info, Range, Store


class Gcs(Store):
    extra, packages = "gs", "gcsfs"
    # `etag` changes with the metadata too, and `generation` when the same bytes are put again.
    validator_fields = ("md5Hash", "crc32c", "generation")

    def connect(self, options: dict[str, Any]) -> Any:
        import gcsfs

        # The default class opens a gRPC channel, which crashes a forked worker.
        plain = gcsfs.core.GCSFileSystem
        session = http.proxies() | (options.get("session_kwargs") or {})
        return plain(
            **plain._get_kwargs_from_urls(self._url) | options | {"session_kwargs": session}
        )

    def classify(self, error: Exception) -> failures.Failure:
        if str(error).startswith("Forbidden"):  # All that gcsfs keeps of a 403.
            return failures.Failure(PermissionError, 403)
        failure = super().classify(error)
        # gcsfs words a failed refresh of its token as GCS words an expired one, and retries both.
        is_token = re.search("Invalid (gcloud )?credentials", str(error), re.IGNORECASE)
        if is_token and failure.status in (None, 401):
            return failures.Failure(ConnectionError, 401)
        return failure._replace(kind=ConnectionError) if failure.status == 501 else failure

    def info(self, url: str) -> Info:
        """Get an object's metadata alone."""
        # gcsfs would also list the bucket, or ask about it, which readers often may not.
        if not self.fs.split_path(url)[1]:
            return Info(True)
        address = self.fs.url(url).replace("/download/storage/", "/storage/", 1)

        async def run() -> Info:
            metadata = address.replace("alt=media", "alt=json")
            async with self._get(metadata, {}, inflate=True) as response:
                return self.parse_info({**await response.json(content_type=None), "type": "file"})

        return sync(self.fs.loop, run)  # type: ignore[no-any-return]

    def read(self, url: str, wanted: Range) -> None:
        """Read a range over HTTP."""
        # gcsfs's own reads inflate each range of a gzip-encoded object, and ignore Retry-After.
        pending = self._get(self.fs.url(url), wanted.header, inflate=False)
        sync(self.fs.loop, http.read, pending, wanted, _generation)

    def write(self, url: str, content: bytes) -> None:
        self.fs.pipe_file(url, content)

    def _get(self, url: str, headers: dict[str, str], inflate: bool) -> http.Response:
        options = {
            # Unless gzip is accepted, a gzip-encoded object comes inflated and whole.
            "headers": self.fs._get_headers({"Accept-Encoding": "gzip", **headers}),
            "params": self.fs._get_params({}),
            "auto_decompress": inflate,
        }
        return http.request(self.fs._set_session, url, options)


def _generation(response: Any) -> tuple[str, str]:
    return response.headers.get("X-Goog-Generation", ""), ""
