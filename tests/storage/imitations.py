"""As much of three stores' protocols as their real clients need to read a folder."""

import hashlib
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.storage.servers import Handler


def digest(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


class Imitation(Handler):
    def answer(self):
        url = urlsplit(self.path)
        self.root, self.query = Path(self.directory), dict(parse_qsl(url.query))
        self.may_list = self.server.missing_status == 404
        return self.route(unquote(url.path))

    def inside(self, prefix):
        """Return the keys of the files, and of the folders, that begin with a prefix."""
        folder, _, start = prefix.rpartition("/")
        paths = sorted((self.root / folder).glob(f"{start}*"))
        keys = {str(path.relative_to(self.root)): path.is_dir() for path in paths}
        return [k for k in keys if not keys[k]], [f"{k}/" for k in keys if keys[k]]


class Gcs(Imitation):
    """The bucket "bucket". A gzip file is served as `gsutil cp -Z` would have stored it."""

    def route(self, path):
        rest = path.partition("/storage/v1/b/bucket")[2]
        if rest == "/o" and self.may_list:
            files, folders = self.inside(self.query.get("prefix", ""))
            listing = {"kind": "storage#objects", "prefixes": folders}
            return self.reply(200, (), listing | {"items": list(map(self.resource, files))})
        if not (file := self.root / rest[3:]).is_file():
            status = self.server.missing_status if rest else 401
            return self.reply(status, (), {"error": {"code": status, "message": "No."}})
        if self.query.get("alt") != "media":
            return self.reply(200, (), self.resource(rest[3:]))
        headers = {"X-Goog-Generation": file.stat().st_mtime_ns}
        if file.read_bytes().startswith(b"\x1f\x8b"):
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return self.reply(200, (), "inflated, and whole")
            headers["Content-Encoding"] = "gzip"
        return self.send_file(file, headers)

    def resource(self, key):
        found = (self.root / key).stat()
        return {
            "bucket": "bucket",
            "name": key,
            "size": str(found.st_size),
            "generation": str(found.st_mtime_ns),
            "etag": str(found.st_ctime_ns),
            "md5Hash": digest(self.root / key),
        }


class Hub(Imitation):
    """The data set "owner/repo", whose files are on a CDN with signatures that can expire.

    A link that is resolved with a Range header serves that range alone.
    """

    def route(self, path):
        signature = str(getattr(self.server, "signature", 0))
        asked = self.headers.get("Range", "")
        if path.startswith("/cdn/"):
            file = self.root / path.removeprefix("/cdn/")
            if self.query.pop("range", asked) != asked:
                return self.reply(403)
            if self.query != {"signature": signature, "content": digest(file)}:
                return self.reply(403)
            return self.send_file(file, {"ETag": '"of the CDN"'})
        if self.headers.get("Authorization") != "Bearer hf_dummy":
            return self.reply(401)
        if key := path.partition("/resolve/main/")[2]:
            self.server.requests.append(("resolve", None))
            content = digest(self.root / key)
            place = f"/cdn/{quote(key)}?signature={signature}&content={content}&range={asked}"
            place = getattr(self.server, "cdn", "") + place
            return self.reply(302, {"Location": place, "X-Linked-ETag": f'"{content}"'})
        if "/tree/main" not in path:
            return self.reply(200, (), {"id": "owner/repo"})
        files, folders = self.inside(f"{path.partition('/tree/main')[2]}/".lstrip("/"))
        entries = [{"type": "directory", "path": key[:-1], "oid": "0"} for key in folders]
        for key in files:
            size, content = (self.root / key).stat().st_size, digest(self.root / key)
            entries.append({"type": "file", "path": key, "size": size, "oid": content})
        if not entries:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"}, {"error": "No."})
        return self.reply(200, (), entries)


class S3(Imitation):
    """The bucket "bucket", with the faults that moto's server cannot be made to have."""

    def do_HEAD(self):
        self.do_GET()

    def route(self, path):
        file = self.root / path.removeprefix("/bucket").lstrip("/")
        if "list-type" in self.query and self.may_list:
            files, folders = self.inside(self.query.get("prefix", ""))
            parts = [f"<CommonPrefixes><Prefix>{k}</Prefix></CommonPrefixes>" for k in folders]
            for key in files:  # The ETag lacks its quotes, as with some implementations.
                size, tag = (self.root / key).stat().st_size, digest(self.root / key)
                fields = f"<Key>{escape(key)}</Key><Size>{size}</Size><ETag>{tag}</ETag>"
                parts.append(f"<Contents>{fields}</Contents>")
            body = f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()
            self.begin(200, {"Content-Length": len(body)})
            return self.wfile.write(body)
        if not file.is_file():
            return self.reply(self.server.missing_status)
        return self.send_file(file, {"ETag": f'"{digest(file)}"'})
