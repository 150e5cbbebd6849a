"""A badly behaved HTTP server, on loopback."""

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

    def handle_error(self, request, client_address):
        pass  # Clients hang up once they have what they want.


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with server.lock:
            server.requests.append((path.name, wanted and int(wanted[1])))
            fails = server.fail_every and len(server.requests) % server.fail_every == 0
        time.sleep(server.latency)
        if fails or server.token not in self.path:
            return self.send_error(503 if fails else 403)
        if not path.is_file():
            return super().do_GET() if path.exists() else self.send_error(server.missing_status)
        start, stop = 0, (size := path.stat().st_size)
        if wanted and not server.ignores_range:
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, size)
            if start >= size:
                return self.send_error(416)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", stop - start)
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            self.wfile.write(body := file.read(stop - start)[: server.drop_after])
            self.close_connection = len(body) < stop - start
        return None

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(folder):
    server = Server(("127.0.0.1", 0), lambda *a: Handler(*a, directory=str(folder)))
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
