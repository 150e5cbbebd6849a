"""A badly behaved HTTP server, on loopback."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    latency = 0.0
    drop_after = None  # Bytes of each response.
    fail_every = None  # Requests, with a 503.
    ignores_range = False
    missing_status = 404
    token = ""
    refusals = ()  # A status, headers and content for each of the next requests.
    sent = 0  # Bytes of files.

    def handle_error(self, request, client_address):
        pass  # Clients hang up once they have what they want.


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        self.wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        name = Path(self.translate_path(self.path)).name
        with server.lock:
            server.requests.append((name, self.wanted and int(self.wanted[1])))
            fails = server.fail_every and len(server.requests) % server.fail_every == 0
            refusal, server.refusals = server.refusals[:1], server.refusals[1:]
        time.sleep(server.latency)
        if refusal:
            return self.reply(*refusal[0])
        if fails or server.token not in self.path:
            return self.send_error(503 if fails else 403)
        return self.answer()

    def answer(self):
        if (path := Path(self.translate_path(self.path))).is_file():
            return self.send_file(path, {"ETag": f'"{path.stat().st_mtime_ns}"'})
        return super().do_GET() if path.exists() else self.send_error(self.server.missing_status)

    def reply(self, status, headers=(), content=b""):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.begin(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(body * (self.command != "HEAD"))

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def send_file(self, path, headers, total=None):
        server, wanted = self.server, self.wanted
        status, start, stop = 200, 0, (size := path.stat().st_size)
        if wanted and not server.ignores_range:
            status, start, stop = 206, int(wanted[1]), min(int(wanted[2]) + 1, size)
            if start >= size:
                return self.send_error(416)
            headers = {"Content-Range": f"bytes {start}-{stop - 1}/{total or size}", **headers}
        self.begin(status, {"Content-Length": stop - start, **headers})
        if self.command == "HEAD":
            return None
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            body = file.read(stop - start)[: server.drop_after]
            with server.lock:
                server.sent += len(body)
            self.wfile.write(body)
            self.close_connection = len(body) < stop - start
        return None

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(folder, handler=Handler):
    server = Server(("127.0.0.1", 0), lambda *a: handler(*a, directory=str(folder)))
    server.lock, server.requests = threading.Lock(), []
    server.url = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
