"""The store for s3://, which uses s3fs."""

from typing import Any

from fsspec.asyn import sync

from . import failures
from .base import Info, Range, Store, bare_tag

_CHUNK = 1 << 20


class S3(Store):
    extra, packages = "s3", "s3fs"
    validator_fields = ("ETag", "LastModified")

    def connect(self, options: dict[str, Any]) -> Any:
        # botocore and s3fs would each try again inside our attempts, and ignore Retry-After.
        config = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
        fs = super().connect(options | {"config_kwargs": config | options.get("config_kwargs", {})})
        fs.retries = 1
        return fs

    def info(self, url: str) -> Info:
        try:
            return super().info(url)
        except OSError as error:
            if self.classify(error).status in (400, 403):
                self.fs.cat_file(url, start=0, end=1)  # A refused HEAD has no reason; a GET has.
            raise

    def parse_info(self, entry: dict[str, Any]) -> Info:
        # A file's stored version is that of its quoted ETag, though some listings give it bare.
        tag = bare_tag(entry.get("ETag") or "")
        return super().parse_info(entry | {"ETag": tag and f'"{tag}"'})

    def classify(self, error: Exception) -> failures.Failure:
        # s3fs raises some of its translations without naming botocore's error as their cause.
        hidden = error.__context__
        return failures.classify(hidden if hidden and hasattr(hidden, "response") else error)

    def read(self, url: str, wanted: Range) -> None:
        """Read a range. Unlike `cat_file`, this sees the ETag, and keeps a partial response."""
        bucket, key, version = self.fs.split_path(url)
        options = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
        options |= wanted.header | self.fs.req_kw

        async def run() -> None:
            try:
                response = await self.fs._call_s3("get_object", self.fs.kwargs, **options)
            except OSError as error:
                if self.classify(error).status == 416:
                    raise wanted.file.changed() from None
                raise
            try:
                size = response.get("ContentRange", "").rpartition("/")[2]
                wanted.validate(int(size) if size.isdecimal() else None, response.get("ETag", ""))
                start = wanted.at if size else 0
                await wanted.receive_body(lambda: response["Body"].read(_CHUNK), start)
            finally:
                response["Body"].close()

        sync(self.fs.loop, run)

    def write(self, url: str, content: bytes) -> None:
        self.fs.pipe_file(url, content)  # `makedirs` would list the bucket, or create it.
